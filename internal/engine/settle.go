package engine

import (
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

const (
	// settleLinger is how long outcomes wait for those of the jobs that are queued behind them.
	settleLinger   = 5 * time.Millisecond
	maxSettle      = 2 * planner.MaxJobs
	maxSettleBytes = 16 << 20
	// A worker claims nothing while it holds this much that it has yet to store.
	maxUnstored      = 2 * maxSettle
	maxUnstoredBytes = 4 * maxSettleBytes
)

// unstored counts outcomes from the end of their run: those that wait for the settler, are in its call,
// or are pending. It is guarded by mu.
type unstored struct{ outcomes, bytes int }

func (u *unstored) add(job *Job) {
	job.outcomeBytes = job.Outcome.bytes()
	u.outcomes++
	u.bytes += job.outcomeBytes
}

func (u *unstored) remove(job *Job) {
	u.outcomes--
	u.bytes -= job.outcomeBytes
	job.Outcome.Report = nil // jobs are allocated together, so one that runs on would keep the others' results
}

func (u *unstored) full() bool { return u.outcomes >= maxUnstored || u.bytes >= maxUnstoredBytes }

// settle stores outcomes, as many at a time as have gathered, until ctx ends. It leaves those that meet
// a lock to [Engine.retryPending].
func (e *Engine) settle(ctx context.Context) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-e.outcomesReady:
		}
		e.linger()
		left, ok := e.store(ctx, e.setAsideIf(e.takeOutcomes(), e.isAwaited), nil)
		// One busy key undoes a whole call, so those that need none get another.
		if rest := e.setAsideIf(left, func(string) bool { return true }); ok && len(rest) < len(left) {
			left, ok = e.store(ctx, rest, nil)
		}
		if !ok {
			return
		}
		e.setAside(left)
	}
}

// store stores a batch, after waiting for some keys, and returns the outcomes that a lock kept out. If the
// database won't take the batch, it tries each half, to single out the cause. It is false if the worker has to stop.
func (e *Engine) store(ctx context.Context, batch []*Job, await []Key) (pending []*Job, ok bool) {
	if len(batch) == 0 {
		return nil, true
	}
	closing := e.closing(batch)
	var settled Settled
	var rejection error
	if !e.persist(ctx, func(ctx context.Context) (err error) {
		settled, err = e.Store.Settle(ctx, batch, closing, await)
		if errors.Is(err, ErrLocked) || errors.Is(err, ErrRefused) && !batch[0].refused {
			rejection, err = err, nil
		}
		return err
	}) {
		return nil, false
	}
	switch {
	case rejection == nil:
	case errors.Is(rejection, ErrLocked):
		return slices.Clone(batch), true
	case len(batch) > 1:
		first, ok := e.store(ctx, batch[:len(batch)/2], await)
		if !ok {
			return nil, false
		}
		second, ok := e.store(ctx, batch[len(batch)/2:], await)
		return append(first, second...), ok
	default:
		batch[0].refused, batch[0].Outcome.Kind = true, FailedPermanently
		batch[0].Outcome.Report = &Report{
			Error: "storing the outcome: " + strconv.QuoteToASCII(rejection.Error()), Logged: "the database refused its outcome",
		}
		return e.store(ctx, batch, nil)
	}
	e.logFailures(settled)
	pending = e.release(batch, settled)
	if emptied := e.emptiedBeside(batch, closing); len(emptied) > 0 {
		_ = e.try(ctx, func(ctx context.Context) error { // otherwise they expire
			_, err := e.Store.Settle(ctx, nil, emptied, nil)
			return err
		})
	}
	return pending, true
}

func (e *Engine) linger() {
	e.mu.Lock()
	select {
	case <-e.queueEmptied:
	default:
	}
	queued := len(e.queue.jobs) > 0
	e.mu.Unlock()
	if queued {
		select {
		case <-e.queueEmptied:
		case <-time.After(settleLinger):
		}
	}
}

func (e *Engine) takeOutcomes() []*Job {
	e.mu.Lock()
	defer e.mu.Unlock()
	n := batchLength(e.outcomes)
	batch := e.outcomes[:n:n]
	if e.outcomes = append(make([]*Job, 0, n), e.outcomes[n:]...); len(e.outcomes) > 0 {
		e.outcomesReady.raise()
	}
	return batch
}

// batchLength is how many of these outcomes go in the next call.
func batchLength(jobs []*Job) (n int) {
	for bytes := 0; n < min(len(jobs), maxSettle) && bytes < maxSettleBytes; n++ {
		bytes += jobs[n].outcomeBytes
	}
	return n
}

// closing returns the leases that a batch empties.
func (e *Engine) closing(batch []*Job) (closing []int64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, job := range batch {
		job.lease.settling = 0
	}
	for _, job := range batch {
		l := job.lease
		if l.settling++; l.settling == l.jobs {
			closing = append(closing, job.Lease)
		}
	}
	return closing
}

// emptiedBeside returns a stored batch's other leases that are now empty. That happens when both loops
// store the last of a lease's jobs at the same time, so that neither is closing it.
func (e *Engine) emptiedBeside(batch []*Job, closing []int64) (emptied []int64) {
	seen := setOf(closing)
	e.mu.Lock()
	defer e.mu.Unlock()
	var last *lease
	for _, job := range batch {
		if job.lease != last && job.lease.jobs == 0 && !seen[job.Lease] {
			seen[job.Lease], emptied = true, append(emptied, job.Lease)
		}
		last = job.lease
	}
	return emptied
}

// release lets go of the jobs whose outcomes were stored, and returns the rest.
func (e *Engine) release(batch []*Job, settled Settled) (pending []*Job) {
	unsettled, failed := setOf(settled.Pending), setOf(append(settled.Failed, settled.Dead...))
	e.mu.Lock()
	defer e.mu.Unlock()
	var activity *Activity
	for _, job := range batch {
		if job.returning {
			job.returning = false
			e.returning--
		}
		if unsettled[job] {
			pending = append(pending, job)
			continue
		}
		e.claimed--
		e.unstored.remove(job)
		e.leaveLease(job)
		e.dismissSuspect(job)
		if job.limited {
			e.events.ended.add(job.Task)
		}
		if activity == nil || activity.Task != job.Task {
			activity = e.activityOf(job.Task)
		}
		switch o := &job.Outcome; {
		case failed[job]:
			activity.Failed++
		case o.Kind == Succeeded || o.Completed:
			activity.Succeeded++
		case o.Kind == Returned && o.Delay == 0:
			e.events.returned = true
		}
	}
	if settled.Woken != nil {
		e.events.woken.add(*settled.Woken)
	}
	if settled.Woken != nil || settled.Marked {
		e.newWork.raise()
	}
	e.stateChanged.raise()
	e.windingDown.raise()
	e.outcomesStored.raise()
	return pending
}

func (e *Engine) logFailures(settled Settled) {
	for _, job := range settled.Dead {
		e.Logger.Error("pgwork: job is dead", "task", job.Task, "id", job.ID, "attempt", job.Attempt, "error", job.Outcome.Report.Logged)
	}
	for _, job := range settled.Failed {
		e.Logger.Warn("pgwork: job failed", "task", job.Task, "id", job.ID, "attempt", job.Attempt,
			"retry_in", job.Outcome.Delay.Round(time.Millisecond), "error", job.Outcome.Report.Logged)
	}
}

// activityOf needs mu.
func (e *Engine) activityOf(task string) *Activity {
	a := e.activity[task]
	if a == nil {
		a = &Activity{Task: task}
		e.activity[task] = a
	}
	return a
}

func (e *Engine) takeActivity() (all []Activity) {
	e.mu.Lock()
	defer e.mu.Unlock()
	for _, a := range e.activity {
		all = append(all, *a)
	}
	clear(e.activity)
	return all
}

func setOf[T comparable](items []T) map[T]bool {
	set := make(map[T]bool, len(items))
	for _, item := range items {
		set[item] = true
	}
	return set
}
