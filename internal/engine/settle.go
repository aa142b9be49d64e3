package engine

import (
	"context"
	"time"
)

const (
	// settleLinger is how long outcomes wait for those of the jobs that are queued behind them.
	settleLinger   = 5 * time.Millisecond
	maxSettle      = 2 * MaxClaim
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
		case <-e.ended:
			e.linger()
			batch = e.takeOutcomes()
		}
		if len(batch) == 0 {
			continue
		}
		var settled Settled
		if !e.persistFor(ctx, e.callTime()+timeToStore(batch), func(ctx context.Context) (err error) {
			settled, err = e.Store.Settle(ctx, batch, e.prepare(batch))
			return err
		}) {
			return
		}
		for _, job := range settled.Failed {
			e.logFailure(job)
		}
		pending = append(pending, e.release(batch, settled)...)
		if len(pending) == 0 {
			retries = 0
		} else if retry == nil {
			retry = time.After(RetryDelay(retries))
		}
	}
}

// timeToStore allows a batch 10 s for each MB, so that a large one doesn't time out for ever.
func timeToStore(batch []*Job) (d time.Duration) {
	for _, job := range batch {
		d += time.Duration(job.Outcome.bytes()) * 10 * time.Microsecond
	}
	return d
}

func (e *Engine) linger() {
	e.mu.Lock()
	select {
	case <-e.drained:
	default:
	}
	queued := len(e.queue.jobs) > 0
	e.mu.Unlock()
	if queued {
		select {
		case <-e.drained:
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
		e.ended.raise()
	}
	return batch
}

// prepare returns the leases that a batch empties. It marks the jobs of lost leases as indirect:
// this worker may hold them again under another lease, which a plain delete wouldn't tell apart.
func (e *Engine) prepare(batch []*Job) (closing []int64) {
	e.mu.Lock()
	defer e.mu.Unlock()
	now := time.Now()
	for _, job := range batch {
		job.lease.settling = 0
	}
	for _, job := range batch {
		l := job.lease
		job.Outcome.Indirect = job.Outcome.Indirect || !l.alive(now)
		if l.settling++; l.settling == l.jobs {
			closing = append(closing, job.Lease)
		}
	}
	return closing
}

// release lets go of the jobs whose outcomes were stored, and returns the rest.
func (e *Engine) release(batch []*Job, settled Settled) (pending []*Job) {
	unsettled, failed := setOf(settled.Pending), setOf(settled.Failed)
	e.mu.Lock()
	defer e.mu.Unlock()
	var activity *Activity
	for _, job := range batch {
		if job.returning {
			job.returning = false
			e.returning--
		}
		if unsettled[job.ID] {
			job.Outcome.Indirect = true
			pending = append(pending, job)
			continue
		}
		e.held--
		e.leaveLease(job)
		if job == e.suspect {
			e.suspect = nil
		}
		if job.limited {
			e.news.freed = append(e.news.freed, job.Stream)
		}
		if activity == nil || activity.Task != job.Task {
			activity = e.activityOf(job.Task)
		}
		switch o := &job.Outcome; {
		case failed[job]:
			activity.Failed++
		case o.Ending == Succeeded || o.Completed:
			activity.Succeeded++
		case o.Ending == Returned && o.Delay == 0:
			e.news.returned = true
		}
	}
	if settled.Stirred {
		e.woken.raise()
	}
	e.nudged.raise()
	e.quieted.raise()
	e.settledUp.raise()
	return pending
}

func (e *Engine) logFailure(job *Job) {
	if o := &job.Outcome; o.Ending == Dead {
		e.Logger.Error("pgwork: job is dead", "task", job.Task, "id", job.ID, "attempt", job.Attempt(), "error", o.Report.Logged)
	} else {
		e.Logger.Warn("pgwork: job failed", "task", job.Task, "id", job.ID, "attempt", job.Attempt(),
			"retry_in", o.Delay.Round(time.Millisecond), "error", o.Report.Logged)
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
