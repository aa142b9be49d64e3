package engine

import (
	"slices"
	"time"
)

// maxTurns is how many groups or priorities share one claim.
const maxTurns = 256

// plan shares one claim among streams: by priority, then by turns among groups, then by age.
type plan struct {
	demand
	maxJobs    int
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

// plan picks the streams that are next in line.
func (d *directory) plan(want demand, maxJobs int, now time.Time) *plan {
	horizon := noPriority // beyond it, better streams may be unlisted
	for _, last := range d.unlisted {
		horizon = min(horizon, last.Priority)
	}
	p := &plan{demand: want, maxJobs: maxJobs}
	for _, t := range d.turns {
		if t.priority > horizon || len(p.turns) >= min(want.slots, maxTurns) {
			break
		}
		before := len(p.candidates)
		for _, s := range t.streams {
			if !d.holds.has(s.Stream, now) && (want.room > 0 || !s.limited) {
				p.candidates = append(p.candidates, candidate{stream: s, turn: t})
			}
		}
		if len(p.candidates) > before {
			p.turns = append(p.turns, t)
		}
	}
	return p
}

// planOnly stands for a claim that has already been made, on the directory's only stream.
func (d *directory) planOnly(want demand, maxJobs int) *plan {
	t := d.turns[0]
	only := candidate{stream: t.streams[0], turn: t, more: true, quota: min(want.slots, maxJobs)}
	return &plan{demand: want, maxJobs: maxJobs, turns: []*turn{t}, candidates: []candidate{only}}
}

// most is how many jobs a candidate could fill the demand with.
func (p *plan) most(c *candidate) int {
	slots := p.slots
	if c.limited {
		slots = min(slots, p.room)
	}
	return min(slots*c.task.BatchSize, p.maxJobs)
}

// levels splits the candidates by priority.
func (p *plan) levels() [][]candidate {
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

// peeks says how far to read each candidate: an even share, or more where the last claim took more.
func (p *plan) peeks() (picks []Pick, total int) {
	for n, level := range p.levels() {
		for i := range level {
			c := &level[i]
			c.depth = min(p.most(c), max(min(p.slots*c.task.BatchSize, p.maxJobs)/len(level), c.taken+c.taken/2, 2)+1)
			picks = append(picks, Pick{Stream: &c.Stream, From: c.cursor, Quota: c.depth})
			if n == 0 {
				total += c.depth
			}
		}
	}
	return picks, total + min(p.slots, p.maxJobs)
}

// deal sets the quotas from what a peek of "total" jobs saw.
func (p *plan) deal(seen [][]Position, total int) {
	for i := range p.candidates {
		c := &p.candidates[i]
		total -= len(seen[i])
		c.seen, c.more = seen[i], len(seen[i]) == c.depth || total == 0
	}
	slots, first := float64(p.slots), 0
	for _, level := range p.levels() {
		var hands [][]int
		complete := true
		for _, turn := range split(level, func(a, b *candidate) bool { return a.turn == b.turn }) {
			hand, all := oldestFirst(turn, first)
			hands, complete, first = append(hands, hand), complete && all, first+len(turn)
		}
		for len(hands) > 0 {
			hands = slices.DeleteFunc(hands, func(hand []int) bool { return len(hand) == 0 })
			for i, hand := range hands {
				if slots < 1e-6 || len(p.order) == p.maxJobs {
					return
				}
				c := &p.candidates[hand[0]]
				c.quota++
				slots -= 1 / float64(c.task.BatchSize)
				p.order, hands[i] = append(p.order, hand[0]), hand[1:]
			}
		}
		if !complete {
			return
		}
	}
}

// oldestFirst merges what was seen of one turn's candidates, which are numbered from first. It stops
// where an unseen job could be next, and reports whether that never happened. A limited stream
// holds nobody up.
func oldestFirst(turn []candidate, first int) (hand []int, all bool) {
	type card struct {
		Position
		candidate int
		last      bool
	}
	var cards []card
	for i, c := range turn {
		cut := c.more && !c.limited
		if cut && len(c.seen) == 0 {
			return nil, false
		}
		for n, position := range c.seen {
			cards = append(cards, card{position, first + i, cut && n == len(c.seen)-1})
		}
	}
	if len(turn) > 1 {
		slices.SortFunc(cards, func(a, b card) int { return a.Compare(b.Position) })
	}
	for _, c := range cards {
		if hand = append(hand, c.candidate); c.last {
			return hand, false
		}
	}
	return hand, true
}

// claim asks for the quotas. Its picks are the candidates that have one.
func (p *plan) claim() Claim {
	claim := Claim{MaxBytes: maxClaimBytes}
	batchSize, numbers := p.maxJobs, make([]int32, len(p.candidates))
	for i := range p.candidates {
		if c := &p.candidates[i]; c.quota > 0 {
			claim.Picks = append(claim.Picks, Pick{Stream: &c.Stream, From: c.cursor, Quota: c.quota})
			claim.Total += c.quota
			numbers[i] = int32(len(claim.Picks))
			batchSize = min(batchSize, c.task.BatchSize)
		}
	}
	for _, i := range p.order {
		claim.Dealt = append(claim.Dealt, numbers[i])
	}
	claim.Room = p.room * batchSize
	return claim
}

// inOrder lines up the jobs that each candidate yielded as they were dealt.
func (p *plan) inOrder(yielded [][]*Job) []*Job {
	if len(p.candidates) == 1 {
		return yielded[0]
	}
	jobs := make([]*Job, 0, len(p.order))
	for _, i := range p.order {
		if len(yielded[i]) > 0 {
			jobs, yielded[i] = append(jobs, yielded[i][0]), yielded[i][1:]
		}
	}
	return jobs
}
