package planner

import (
	"slices"
	"time"
)

// maxTurns is how many groups or priorities share one claim.
const maxTurns = 256

// Plan shares one claim among streams. Call Peek, and Share if that asks for anything; then Claim and Record.
type Plan struct {
	Demand
	planner    *Planner
	turns      []*turn
	candidates []candidate // in the order of their turns
	// order names, job by job, the candidate that is to run next.
	order []int
}

type candidate struct {
	*stream
	turn  *turn
	depth int        // how far to peek
	seen  []Position // what the peek found
	more  bool       // there may be jobs beyond those
	quota int
}

// Plan chooses the streams that are next in line. It returns nil if there are none.
func (p *Planner) Plan(want Demand, now time.Time) *Plan {
	horizon := noPriority // beyond it, better streams may be unlisted
	for _, last := range p.unlisted {
		horizon = min(horizon, last.Priority)
	}
	plan := &Plan{Demand: want, planner: p}
	for _, t := range p.turns {
		if t.priority > horizon || len(plan.turns) >= min(want.Slots, maxTurns) {
			break
		}
		before := len(plan.candidates)
		for _, s := range t.streams {
			if !p.waiting(s.Stream, now) && (want.Room > 0 || !s.limited) {
				plan.candidates = append(plan.candidates, candidate{stream: s, turn: t})
			}
		}
		if len(plan.candidates) > before {
			plan.turns = append(plan.turns, t)
		}
	}
	switch len(plan.candidates) {
	case 0:
		return nil
	case 1:
		only := &plan.candidates[0]
		only.quota, only.more = plan.most(only), true
	}
	return plan
}

// most is how many jobs a candidate could fill the demand with.
func (p *Plan) most(c *candidate) int {
	slots := p.Slots
	if c.limited {
		slots = min(slots, p.Room)
	}
	return min(slots*c.batchSize, p.planner.maxJobs)
}

// levels splits the candidates by priority.
func (p *Plan) levels() [][]candidate {
	return split(p.candidates, func(a, b *candidate) bool { return a.Priority == b.Priority })
}

func split(all []candidate, together func(a, b *candidate) bool) (parts [][]candidate) {
	for len(all) > 0 {
		n := 1
		for n < len(all) && together(&all[0], &all[n]) {
			n++
		}
		parts, all = append(parts, all[:n]), all[n:]
	}
	return parts
}

// Peek says how far to read each stream, and how many jobs in all, before the claim can be shared
// out: an even share, or more where the last claim took more. A single stream needs no peek.
func (p *Plan) Peek() (picks []Pick, total int) {
	if len(p.candidates) == 1 {
		return nil, 0
	}
	maxJobs := p.planner.maxJobs
	for n, level := range p.levels() {
		for i := range level {
			c := &level[i]
			c.depth = min(p.most(c), max(min(p.Slots*c.batchSize, maxJobs)/len(level), c.taken+c.taken/2, 2)+1)
			picks = append(picks, Pick{Stream: c.Stream, From: c.cursor, Quota: c.depth})
			if n == 0 {
				total += c.depth
			}
		}
	}
	return picks, total + min(p.Slots, maxJobs)
}

// Share sets the quotas from what a peek of "total" jobs saw. Each turn gets one job at a time.
func (p *Plan) Share(seen [][]Position, total int) {
	for i := range p.candidates {
		c := &p.candidates[i]
		total -= len(seen[i])
		c.seen, c.more = seen[i], len(seen[i]) == c.depth || total == 0
	}
	slots, first := float64(p.Slots), 0
	for _, level := range p.levels() {
		var lines [][]int // for each turn, the candidates of its jobs, oldest first
		complete := true
		for _, turn := range split(level, func(a, b *candidate) bool { return a.turn == b.turn }) {
			line, all := oldestFirst(turn, first)
			lines, complete, first = append(lines, line), complete && all, first+len(turn)
		}
		for len(lines) > 0 {
			lines = slices.DeleteFunc(lines, func(line []int) bool { return len(line) == 0 })
			for i, line := range lines {
				if slots < 1e-6 || len(p.order) == p.planner.maxJobs {
					return
				}
				c := &p.candidates[line[0]]
				c.quota++
				slots -= 1 / float64(c.batchSize)
				p.order, lines[i] = append(p.order, line[0]), line[1:]
			}
		}
		if !complete { // unseen jobs of this priority come before any of the next
			return
		}
	}
}

// oldestFirst merges what was seen of one turn's candidates, which are numbered from first. It stops
// where an unseen job could be next, and reports whether that never happened. A limited stream
// holds nobody up.
func oldestFirst(turn []candidate, first int) (line []int, all bool) {
	type seenJob struct {
		Position
		candidate int
		last      bool
	}
	var jobs []seenJob
	for i, c := range turn {
		cut := c.more && !c.limited
		if cut && len(c.seen) == 0 {
			return nil, false
		}
		for n, position := range c.seen {
			jobs = append(jobs, seenJob{position, first + i, cut && n == len(c.seen)-1})
		}
	}
	if len(turn) > 1 {
		slices.SortFunc(jobs, func(a, b seenJob) int { return a.Compare(b.Position) })
	}
	for _, job := range jobs {
		if line = append(line, job.candidate); job.last {
			return line, false
		}
	}
	return line, true
}

// Claim asks for the quotas. It has no picks if the peek saw nothing.
func (p *Plan) Claim() Claim {
	claim := Claim{MaxBytes: MaxBytes}
	batchSize, numbers := p.planner.maxJobs, make([]int32, len(p.candidates))
	for i := range p.candidates {
		if c := &p.candidates[i]; c.quota > 0 {
			claim.Picks = append(claim.Picks, Pick{Stream: c.Stream, From: c.cursor, Quota: c.quota})
			claim.Total += c.quota
			numbers[i] = int32(len(claim.Picks))
			batchSize = min(batchSize, c.batchSize)
		}
	}
	for _, i := range p.order {
		claim.Order = append(claim.Order, numbers[i])
	}
	claim.Room = p.Room * batchSize
	return claim
}

// Record takes in the result of each pick of the claim. It moves cursors on, forgets streams that
// ran out, and sends the turns that were served to the back.
func (p *Plan) Record(results []Result, now, dbNow time.Time) {
	planner, bytes, jobs := p.planner, 0, 0
	for _, r := range results {
		bytes, jobs = bytes+r.Bytes, jobs+r.Jobs
	}
	if jobs > 0 {
		planner.maxJobs = min(MaxBytes*jobs/max(bytes, 1)+1, MaxJobs)
	}
	for i := range p.candidates {
		c := &p.candidates[i]
		var r Result
		granted := c.quota
		if granted > 0 {
			r, results = results[0], results[1:]
			if c.limited = r.Limit != nil; c.limited {
				granted = r.Limit.Granted
				planner.noteLimit(c.Stream, r.Limit, now)
			}
		}
		if c.taken = r.Jobs; r.Jobs > 0 {
			c.moveTo(r.Last, dbNow)
			c.served, c.turn.served = true, true
		}
		ranOut := c.taken < granted && bytes < MaxBytes || !c.more && c.taken == len(c.seen)
		crowded := len(planner.streams) > maxStreams && c.quota > 0
		if ranOut || crowded {
			planner.remove(c.stream)
		}
	}
	planner.rotate(p.turns)
}

// InOrder lines up what each pick of a claim yielded, in the order in which the jobs are to start.
func InOrder[Job any](claim Claim, yielded [][]Job) []Job {
	if len(yielded) == 1 {
		return yielded[0]
	}
	jobs, next := make([]Job, 0, len(claim.Order)), make([]int, len(yielded))
	for _, number := range claim.Order {
		if i := number - 1; next[i] < len(yielded[i]) {
			jobs = append(jobs, yielded[i][next[i]])
			next[i]++
		}
	}
	return jobs
}
