package planner

import (
	"slices"
	"time"
)

// turn is one group at one priority: what takes turns with the others.
type turn struct {
	priority     int64
	group        string
	at, servedAt time.Time
	first        bool // it goes ahead of the line; see passingOver
	streams      []*stream
}

func (t *turn) rank() int {
	if t.first {
		return 0
	}
	return 1
}

type stream struct {
	Stream
	task  *task
	from  Position
	level *level // nil for a group's
	done  bool
}

// Plan shares one claim among streams. Call Peek, and Share if that asks for anything; then Claim and Record.
type Plan struct {
	Demand
	planner    *Planner
	candidates []candidate // in the order of their turns
	// checked are streams that the claim only puts off, if their groups are held.
	checked []candidate
	// order names, job by job, the candidate that is to run next.
	order  []int
	rivals []string // for the claim
}

type candidate struct {
	*stream
	turn  *turn
	depth int        // how far to peek
	seen  []Position // what the peek found
	more  bool       // there may be jobs beyond those
	quota int
}

func (p *Planner) usable(want Demand) Demand {
	if p.onlyLimited {
		want.Slots = min(want.Slots, want.Room)
	}
	return want
}

// limitedShare is how many quick jobs a limited group gets in a turn, if its limit allows. A turn costs
// as much as a dozen jobs, and limited jobs are not claimed ahead to make up for that.
const limitedShare = 32

// turnsFor is how many groups or priorities are to share a claim.
func (p *Planner) turnsFor(want Demand) int {
	if quick := want.Slots > want.Room; quick && p.onlyLimited {
		return min((want.Room+p.share-1)/p.share, maxTurns)
	}
	return min(p.usable(want).Slots, maxTurns)
}

// HasWork reports whether another survey and claim are likely to yield anything.
func (p *Planner) HasWork(want Demand, now time.Time) bool {
	for _, t := range p.tasks {
		if t.setAside && want.Slots > 0 && t.allowed(want, now) {
			return true
		}
	}
	return p.usable(want).Slots > 0 && (p.incomplete || p.Plan(Demand{1, want.Room}, now) != nil)
}

// Plan chooses the streams that are next in line. It returns nil if there are none.
func (p *Planner) Plan(want Demand, now time.Time) *Plan {
	plan := &Plan{Demand: p.usable(want), planner: p}
	turns, wanted := 0, p.turnsFor(want)
	for _, t := range p.turns {
		list := &plan.candidates
		// Once a turn is only checked, so are all after it: they may be of a worse priority.
		if turns >= wanted || p.passingOver && turns > 0 && !t.first || len(plan.checked) > 0 {
			if list = &plan.checked; !p.passingOver {
				break
			}
		}
		before := len(plan.candidates)
		for _, s := range t.streams {
			if !s.done && s.task.allowed(want, now) {
				*list = append(*list, candidate{stream: s, turn: t})
			}
		}
		if len(plan.candidates) > before {
			turns++
		}
	}
	if len(plan.candidates) == 0 {
		return nil
	}
	if n := len(plan.candidates); n == 1 || n == turns && n >= min(wanted, evenShareTurns) && len(plan.levels()) == 1 {
		plan.shareEvenly()
	}
	for _, c := range slices.Backward(plan.candidates) {
		if c.Group != "" {
			plan.rivals = p.moreUrgentThan(c.Priority, want, now)
			break
		}
	}
	return plan
}

// moreUrgentThan returns the tasks that have had jobs of a better priority, among those that the
// next survey will include.
func (p *Planner) moreUrgentThan(priority int64, want Demand, now time.Time) (names []string) {
	for name, t := range p.tasks {
		if t.activeUntil.IsZero() || !t.allowed(want, now) {
			continue
		}
		for better := range t.levels {
			if better < priority {
				names = append(names, name)
				break
			}
		}
	}
	return names
}

// evenShareTurns is how many groups make a peek cost more than the jobs that a claim misses without it.
const evenShareTurns = 32

// shareEvenly sets the quotas as if every candidate had jobs enough.
func (p *Plan) shareEvenly() {
	if len(p.candidates) == 1 {
		p.candidates[0].quota, p.candidates[0].more = p.most(&p.candidates[0]), true
		return
	}
	for i, slots := 0, float64(p.Slots); slots > 1e-6 && len(p.order) < p.planner.maxJobs; i = (i + 1) % len(p.candidates) {
		slots -= p.give(i)
	}
	for i := range p.candidates {
		p.candidates[i].more = true
	}
}

// give adds a job to a candidate's quota, and returns how much of a slot that takes.
func (p *Plan) give(i int) float64 {
	p.candidates[i].quota++
	p.order = append(p.order, i)
	return 1 / float64(p.candidates[i].task.batchSize)
}

// most is how many jobs a candidate could fill the demand with.
func (p *Plan) most(c *candidate) int {
	slots := p.Slots
	if c.task.limited {
		slots = min(slots, p.Room)
	}
	return min(slots*c.task.batchSize, p.planner.maxJobs)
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
// out: an even share, or more where the last claim took more. It returns nil if the claim is shared out already.
func (p *Plan) Peek() (picks []Pick, total int) {
	if p.candidates[0].quota > 0 {
		return nil, 0
	}
	maxJobs := p.planner.maxJobs
	for n, level := range p.levels() {
		for i := range level {
			c := &level[i]
			c.depth = min(p.most(c), max(min(p.Slots*c.task.batchSize, maxJobs)/len(level), c.expected(len(level)), 2)+1)
			picks = append(picks, c.pick(c.depth))
			if n == 0 {
				total += c.depth
			}
		}
	}
	return picks, total + min(p.Slots, maxJobs)
}

// expected is how many jobs a candidate may well yield, among so many of its priority.
func (c *candidate) expected(among int) int {
	if c.level != nil {
		return c.level.taken + c.level.taken/2
	}
	return MaxJobs / among / among // a group is not remembered, and one of a few may be a flood
}

func (c *candidate) pick(quota int) Pick { return Pick{c.Stream, c.from, quota, c.turn.at} }

// Share sets the quotas from what a peek of "total" jobs saw. Each turn gets one job at a time.
func (p *Plan) Share(seen [][]Position, total int) {
	for i := range p.candidates {
		c := &p.candidates[i]
		total -= len(seen[i])
		c.seen, c.more = seen[i], len(seen[i]) == c.depth || total == 0
		if len(c.seen) == 0 && !c.more && c.Group != "" {
			c.seen = []Position{c.from} // asking for a job makes the claim remove the stream's turn
		}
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
				slots -= p.give(line[0])
				lines[i] = line[1:]
			}
		}
		if !complete { // unseen jobs of this priority come before any of the next
			return
		}
	}
}

// oldestFirst merges what was seen of one turn's candidates, which are numbered from first. It stops
// where an unseen job could be next, and reports whether that never happened. A limited task
// holds nobody up.
func oldestFirst(turn []candidate, first int) (line []int, all bool) {
	type seenJob struct {
		Position
		candidate int
		last      bool
	}
	var jobs []seenJob
	for i, c := range turn {
		cut := c.more && !c.task.limited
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
