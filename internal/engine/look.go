package engine

import (
	"context"
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

// budget rations a scan whose cost grows with dead rows. A cheap one runs whenever it is wanted. A
// costly one gets a twentieth of the time, or up to a fifth if that keeps it within 300 ms.
type budget struct{ next time.Time }

func (b *budget) allows(now time.Time) bool { return !now.Before(b.next) }

func (b *budget) spend(now time.Time, cost time.Duration) {
	if saved := now.Add(-50 * time.Millisecond); b.next.Before(saved) {
		b.next = saved
	}
	b.next = b.next.Add(min(20*cost, max(300*time.Millisecond, 5*cost)))
}

// surveyor keeps a planner told of the streams that have jobs.
//
// A full look reads from the start of every index, and so finds whatever landed behind a cursor.
// When the budget forbids one, it looks only for better priorities and leaves the rest to the cursors.
type surveyor struct {
	store   Store
	planner *planner.Planner

	fullBudget, urgentBudget budget
	pagesCost                time.Duration // of the full look that is under way
	lookedUrgently           bool
	// outdated says that there may be jobs that the planner doesn't know of.
	outdated bool
	// owesFullLook says that this was so at a look that the budget cut short.
	owesFullLook bool
	floor        time.Time
	lookedAt     time.Time
	dbNow        time.Time // at lookedAt
}

func (s *surveyor) look(ctx context.Context, mustBeFull bool) (Outlook, error) {
	now := time.Now()
	full := mustBeFull || s.fullBudget.allows(now)
	survey, paging := s.planner.Survey(full, now), s.planner.Paging()
	urgent := !mustBeFull && s.urgentBudget.allows(now) && (len(survey.After) == 0 || paging && !s.lookedUrgently)
	if s.lookedUrgently = urgent; urgent {
		full, survey = false, s.planner.UrgentSurvey(now)
	}
	floor := s.floor
	if full {
		floor = time.Time{}
	}
	outlook, err := s.store.Look(ctx, survey, floor)
	if err != nil {
		return outlook, err
	}

	s.lookedAt, s.dbNow = time.Now(), outlook.Now
	s.floor = earliest(outlook.Now.Add(-time.Second), outlook.Due.first())
	s.planner.Learn(survey, outlook.Heads, outlook.Now)
	if urgent {
		s.urgentBudget.spend(s.lookedAt, outlook.Cost)
	} else if s.pagesCost += outlook.Cost; full || paging && !s.planner.Paging() {
		s.fullBudget.spend(s.lookedAt, s.pagesCost)
		s.pagesCost = 0
	}
	if !full && s.outdated {
		s.planner.Revive()
	}
	s.owesFullLook = !full && (s.owesFullLook || s.outdated)
	s.outdated = false
	return outlook, nil
}

// followUps times the looks that follow a wake-up, for the commits that sent none.
type followUps struct {
	next time.Time // zero once they are over
	gap  time.Duration
}

func (f *followUps) restart() {
	f.gap = 2 * time.Millisecond
	f.next = time.Now().Add(f.gap)
}

func (f *followUps) looked(now time.Time) {
	if f.next.IsZero() || now.Before(f.next) {
		return
	}
	f.gap *= 4
	if f.next = now.Add(f.gap); f.gap > 512*time.Millisecond {
		f.next = time.Time{}
	}
}
