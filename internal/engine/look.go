package engine

import (
	"context"
	"slices"
	"time"
)

// pace rations a scan whose cost grows with dead rows. A cheap one runs whenever it is wanted; a
// dear one gets a twentieth of the time, and up to a fifth to stay within a quarter of a second.
type pace struct{ next time.Time }

func (p *pace) allows(now time.Time) bool { return !now.Before(p.next) }

func (p *pace) charge(now time.Time, cost time.Duration) {
	if saved := now.Add(-50 * time.Millisecond); p.next.Before(saved) {
		p.next = saved
	}
	p.next = p.next.Add(min(20*cost, max(300*time.Millisecond, 5*cost)))
}

// look finds out what there is to do. A full look reads from the start of every index, and so finds
// whatever landed behind a cursor. When the pace forbids one, it looks only for urgent streams and
// leaves the rest to the cursors. A worker that knows of no work may get what it wants at once.
func (c *claimer) look(ctx context.Context, mustBeFull bool, want demand) (Outlook, error) {
	now := time.Now()
	full := mustBeFull || c.fullPace.allows(now)
	survey := c.streams.survey(full, now)
	paging := len(c.streams.unlisted) > 0
	urgent := !mustBeFull && c.urgentPace.allows(now) && (len(survey.After) == 0 || paging && !c.lookedUrgently)
	if c.lookedUrgently = urgent; urgent {
		full, survey = false, c.streams.urgentSurvey(now)
	}
	if !full {
		survey.Floor = c.floor
	} else if want.slots > 0 && c.streams.empty() && !slices.ContainsFunc(c.Tasks, (*Task).batched) {
		survey.Take = &Claim{Total: min(want.slots, c.maxJobs), Room: want.room, MaxBytes: maxClaimBytes}
	}
	outlook, err := c.Store.Look(ctx, survey)
	if err != nil {
		return outlook, err
	}

	c.lookedAt, c.dbNow = time.Now(), outlook.Now
	c.floor = earliest(outlook.Now.Add(-time.Second), outlook.JobDue, outlook.MarkerDue, outlook.ScheduleDue)
	c.streams.learn(survey, outlook)
	if urgent {
		c.urgentPace.charge(c.lookedAt, outlook.Cost)
	} else if c.pagesCost += outlook.Cost; full || paging && len(c.streams.unlisted) == 0 {
		c.fullPace.charge(c.lookedAt, c.pagesCost)
		c.pagesCost = 0
	}
	if full {
		c.streams.holds.prune(now)
	} else if c.stirred {
		c.streams.revive()
	}
	c.owesFullLook = !full && (c.owesFullLook || c.stirred)
	c.stirred = false
	return outlook, nil
}

// tend does the upkeep that is due. It reports whether that changed anything, or may yet.
func (c *claimer) tend(ctx context.Context, o Outlook) (changed bool, err error) {
	c.tendAt = time.Time{}
	for _, chore := range []struct {
		due time.Time
		do  func(ctx context.Context, floor time.Time) (int, error)
	}{
		{o.ScheduleDue, c.FireSchedules},
		{o.JobDue, c.Store.Promote},
		{o.MarkerDue, c.advance},
	} {
		if chore.due.IsZero() {
			continue
		}
		wait := chore.due.Sub(o.Now)
		if wait <= 0 {
			n, err := chore.do(ctx, c.floor)
			if err != nil {
				return changed, err
			}
			changed = changed || n > 0
			wait = 50 * time.Millisecond // what is still due then is locked
		}
		c.tendAt = earliest(c.tendAt, c.lookedAt.Add(min(wait, c.PollInterval)))
	}
	return changed, nil
}

func (c *claimer) advance(ctx context.Context, floor time.Time) (int, error) {
	markers, busy, err := c.Store.Advance(ctx, floor)
	if busy { // the other worker may not have seen every marker
		c.tendAt = earliest(c.tendAt, time.Now().Add(2*time.Millisecond))
		c.contended = true
	}
	return markers, err
}
