package engine

import (
	"context"
	"errors"
	"strconv"
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

const (
	// settleLinger is how long outcomes wait for those of the jobs that are queued behind them.
	settleLinger   = 5 * time.Millisecond
	maxSettle      = 2 * planner.MaxJobs
	maxSettleBytes = 16 << 20
)

// settle stores outcomes, as many at a time as have gathered, until ctx ends.
func (e *Engine) settle(ctx context.Context) {
	var (
		pending []*Job // outcomes that met a lock
		retry   <-chan time.Time
		retries int
	)
	for {
		var batch []*Job
		select {
		case <-ctx.Done():
			return
		case <-retry:
			batch, pending, retry = pending, nil, nil
			retries++
		case <-e.outcomesReady:
			e.linger()
			batch = e.takeOutcomes()
		}
		if len(batch) == 0 {
			continue
		}
		locked, ok := e.store(ctx, batch)
		if !ok {
			return
		}
		pending = append(pending, locked...)
		if len(pending) == 0 {
			retries = 0
		} else if retry == nil {
			retry = time.After(RetryDelay(retries))
		}
	}
}

// store stores a batch, and returns the outcomes that met a lock. If the database won't take the
// batch, it tries each half, to single out the cause. It is false if the worker has to stop.
func (e *Engine) store(ctx context.Context, batch []*Job) (pending []*Job, ok bool) {
	var settled Settled
	var rejection error
	if !e.persist(ctx, func(ctx context.Context) (err error) {
		settled, err = e.Store.Settle(ctx, batch, e.closing(batch))
		if errors.Is(err, ErrLocked) || errors.Is(err, ErrRefused) && !batch[0].refused {
			rejection, err = err, nil
		}
		return err
	}) {
		return nil, false
	}
	switch {
	case rejection == nil:
	case len(batch) > 1:
		first, ok := e.store(ctx, batch[:len(batch)/2])
		if !ok {
			return nil, false
		}
		second, ok := e.store(ctx, batch[len(batch)/2:])
		return append(first, second...), ok
	case errors.Is(rejection, ErrLocked):
		settled = Settled{Pending: batch}
	default:
		batch[0].refused, batch[0].Outcome.Kind = true, FailedPermanently
		batch[0].Outcome.Report = &Report{
			Error: "storing the outcome: " + strconv.QuoteToASCII(rejection.Error()), Logged: "the database refused its outcome",
		}
		return e.store(ctx, batch)
	}
	e.logFailures(settled)
	return e.release(batch, settled), true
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
	n := 0
	for bytes := 0; n < min(len(e.outcomes), maxSettle) && bytes < maxSettleBytes; n++ {
		bytes += e.outcomes[n].Outcome.bytes()
	}
	batch := e.outcomes[:n:n]
	if e.outcomes = append(make([]*Job, 0, n), e.outcomes[n:]...); len(e.outcomes) > 0 {
		e.outcomesReady.raise()
	}
	return batch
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
