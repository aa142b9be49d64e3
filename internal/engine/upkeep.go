package engine

import (
	"context"
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

const (
	// lockedRetry is when to come back to upkeep that is still due after a pass, because it is locked.
	lockedRetry = 50 * time.Millisecond
	// busyRetry is when to come back to markers while another worker advances: it may not have seen them.
	busyRetry = 2 * time.Millisecond
)

// upkeep is the loop that makes jobs ready: it fires schedules, promotes delayed jobs, advances
// lanes and parents, and applies changed limits. The claimer's looks tell it what is due. Each chore fails apart from the others.
type upkeep struct {
	engine     *Engine
	requests   chan upkeepRequest
	promotions int
	failures   [4]int // in a row, by chore
	retryAt    [4]time.Time
}

type upkeepRequest struct {
	Outlook
	floor time.Time
	done  chan upkeepResult
}

type upkeepResult struct {
	changed bool
	// promoted are the tasks whose delayed jobs, due from promotedFrom on, may have become ready.
	promoted     []string
	promotedFrom time.Time
	// retryAt is set if something was left undone that only needs another try.
	retryAt time.Time
}

func (u *upkeep) run(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case request := <-u.requests:
			request.done <- u.pass(ctx, request)
			u.engine.stateChanged.raise()
		}
	}
}

// start asks for a pass, and returns where its result will arrive. Only one may be under way.
func (u *upkeep) start(o Outlook, floor time.Time) <-chan upkeepResult {
	request := upkeepRequest{o, floor, make(chan upkeepResult, 1)}
	u.requests <- request
	return request.done
}

func (u *upkeep) pass(ctx context.Context, r upkeepRequest) (result upkeepResult) {
	e := u.engine
	promote := func(ctx context.Context, floor time.Time) (int, error) {
		u.promotions++
		result.promoted, result.promotedFrom = r.Due.JobTasks, r.Due.Job
		return e.Store.Promote(ctx, r.Due.JobTasks, floor, u.promotions%4 == 1) // the search for urgent jobs is costly
	}
	advance := func(ctx context.Context, floor time.Time) (int, error) {
		advanced, err := e.Store.Advance(ctx, floor)
		if advanced.Woken != nil {
			e.Wake(*advanced.Woken)
		}
		if advanced.Busy {
			result.retryAt = planner.Earliest(result.retryAt, time.Now().Add(busyRetry))
		}
		return advanced.Markers, err
	}
	wakingAll := func(do func(context.Context, time.Time) (int, error)) func(context.Context, time.Time) (int, error) {
		return func(ctx context.Context, floor time.Time) (int, error) {
			n, err := do(ctx, floor)
			if n > 0 {
				e.Wake("")
			}
			return n, err
		}
	}
	applyLimits := func(ctx context.Context, _ time.Time) (int, error) { return e.Store.ApplyLimitChanges(ctx) }
	for i, chore := range []struct {
		due time.Time
		do  func(ctx context.Context, floor time.Time) (int, error)
	}{{r.Due.Schedule, wakingAll(e.FireSchedules)}, {r.Due.Job, promote}, {r.Due.Marker, advance}, {r.Due.LimitChange, wakingAll(applyLimits)}} {
		if chore.due.IsZero() || chore.due.After(r.Now) {
			continue
		}
		if time.Now().After(u.retryAt[i]) {
			if e.try(ctx, func(ctx context.Context) error {
				n, err := chore.do(ctx, r.floor)
				result.changed = result.changed || n > 0
				return err
			}) == nil {
				u.failures[i] = 0
				continue
			}
			u.retryAt[i] = time.Now().Add(RetryDelay(u.failures[i]))
			u.failures[i]++
		}
		result.retryAt = planner.Earliest(result.retryAt, u.retryAt[i])
	}
	return result
}
