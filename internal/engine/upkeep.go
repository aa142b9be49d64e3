package engine

import (
	"context"
	"time"
)

const (
	// lockedRetry is when to come back to upkeep that is still due after a pass, because it is locked.
	lockedRetry = 50 * time.Millisecond
	// busyRetry is when to come back to markers while another worker advances: it may not have seen them.
	busyRetry = 2 * time.Millisecond
)

// upkeep is the loop that makes jobs ready: it fires schedules, promotes delayed jobs, and advances
// lanes and parents. The claimer's looks tell it what is due. Each chore fails apart from the others.
type upkeep struct {
	engine     *Engine
	requests   chan upkeepRequest
	promotions int
	failures   [3]int // in a row, by chore
	retryAt    [3]time.Time
}

type upkeepRequest struct {
	Outlook
	floor time.Time
	done  chan upkeepResult
}

type upkeepResult struct {
	changed bool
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
		return e.Store.Promote(ctx, floor, u.promotions%4 == 1) // the search for urgent jobs is costly
	}
	advance := func(ctx context.Context, floor time.Time) (int, error) {
		markers, busy, err := e.Store.Advance(ctx, floor)
		if busy {
			result.retryAt = earliest(result.retryAt, time.Now().Add(busyRetry))
		}
		return markers, err
	}
	for i, chore := range []struct {
		due time.Time
		do  func(ctx context.Context, floor time.Time) (int, error)
	}{{r.Due.Schedule, e.FireSchedules}, {r.Due.Job, promote}, {r.Due.Marker, advance}} {
		if chore.due.IsZero() || chore.due.After(r.Now) {
			continue
		}
		if time.Now().After(u.retryAt[i]) {
			if e.try(ctx, e.callTime(), func(ctx context.Context) error {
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
		result.retryAt = earliest(result.retryAt, u.retryAt[i])
	}
	return result
}
