package engine

import (
	"context"
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

// budget rations the looks that read from the start, whose cost grows with dead rows and running jobs.
// Cheap ones get a twentieth of the time, which is as good as always. Costly ones come every 300 ms,
// or less often if they would take over a fifth of the time.
type budget struct{ next time.Time }

func (b *budget) allows(now time.Time) bool { return !now.Before(b.next) }

func (b *budget) spend(now time.Time, cost time.Duration) {
	if cost >= 500*time.Microsecond {
		b.next = now.Add(max(300*time.Millisecond, 5*cost))
		return
	}
	if saved := now.Add(-50 * time.Millisecond); b.next.Before(saved) {
		b.next = saved
	}
	b.next = b.next.Add(20 * cost)
}

// surveyor keeps a planner told of the work that there is.
//
// A full look reads from the start of every index, and so finds whatever landed behind a cursor. When
// the budget forbids one, it is made up for later. A poll also covers the tasks that nothing has woken.
type surveyor struct {
	store        Store
	planner      *planner.Planner
	pollInterval time.Duration

	budget budget
	// outdated says that there may be jobs that the planner doesn't know of.
	outdated bool
	// owed is what the budget has left undone since then.
	owed               planner.Scope
	floor              time.Time
	lookedAt, polledAt time.Time
	dbNow              time.Time // at lookedAt
}

// look goes as far as "least" says, whatever the budget.
func (s *surveyor) look(ctx context.Context, least planner.Scope, want planner.Demand) (Outlook, error) {
	now := time.Now()
	scope, floor := least, s.floor
	if scope.FromStart = scope.FromStart || s.budget.allows(now); scope.FromStart {
		floor = time.Time{}
	}
	scope.AllTasks = scope.AllTasks || now.Sub(s.polledAt) >= s.pollInterval || scope.FromStart && s.owed.AllTasks
	survey := s.planner.Survey(scope, want, now, s.dbNow.Add(now.Sub(s.lookedAt)))
	o, err := s.store.Look(ctx, survey, floor)
	if err != nil {
		return o, err
	}

	s.lookedAt, s.dbNow = time.Now(), o.Now
	s.planner.Learn(survey, o.Findings, s.lookedAt, o.Now)
	o.Due.Job, o.Due.JobTasks = s.planner.NextJobDue(o.Now)
	s.floor = planner.Earliest(o.Now.Add(-time.Second), o.Due.first())
	if scope.AllTasks {
		s.polledAt = s.lookedAt
	}
	if scope.FromStart {
		s.budget.spend(s.lookedAt, o.Cost)
		s.owed = planner.Scope{}
	} else {
		s.owed = planner.Scope{FromStart: s.owed.FromStart || s.outdated || scope.AllTasks, AllTasks: s.owed.AllTasks || scope.AllTasks}
	}
	s.outdated = false
	return o, nil
}

// localTime converts from the database's clock. Zero stays zero.
func (s *surveyor) localTime(t time.Time) time.Time {
	if t.IsZero() {
		return t
	}
	return s.lookedAt.Add(min(t.Sub(s.dbNow), s.pollInterval))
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
