package planner

import "time"

// guess returns the claim that a survey is likely to lead to: more from the stream that had the last
// claim to itself. Sending it with the survey saves a round trip, which is a tenth of an idle pick-up.
func (p *Planner) guess(want Demand, now time.Time) *Claim {
	last := p.lastSole
	if last == nil || want.Slots == 0 || last.task.activeUntil.IsZero() || !last.task.allowed(want, now) {
		return nil
	}
	return new(p.planSole(last, &turn{}, want).Claim())
}

// Guessed returns the plan whose claim was a survey's Guess. Call it once that survey has been learned,
// and only if the guess was right.
func (p *Planner) Guessed(want Demand) *Plan {
	return p.planSole(p.turns[0].streams[0], p.turns[0], want)
}

func (p *Planner) planSole(s *stream, t *turn, want Demand) *Plan {
	plan := &Plan{Demand: want, planner: p, candidates: []candidate{{stream: s, turn: t}}}
	plan.shareEvenly()
	return plan
}
