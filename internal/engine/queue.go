package engine

import (
	"slices"
	"time"
)

const (
	// aheadWindow is how much work a worker claims beyond its free slots.
	aheadWindow = 20 * time.Millisecond
	// staleAfter is how long a claimed job may wait for a slot before it is given back.
	staleAfter = 50 * time.Millisecond
	// MaxClaim and maxClaimBytes bound one claim, and what may wait in the queue before the next.
	MaxClaim      = 5000
	maxClaimBytes = 8 << 20
)

// queue holds the jobs that are claimed and not yet started.
type queue struct {
	jobs    []*Job
	slots   float64 // the runs that they will make
	limited float64 // the part of slots that limits govern
	bytes   int
}

// add puts limited jobs in front: a limit counts them from their claim, so they must not wait.
func (q *queue) add(jobs []*Job) {
	var limited []*Job
	q.jobs = slices.Grow(q.jobs, len(jobs))
	for _, job := range jobs {
		q.count(job, 1)
		if job.limited {
			limited = append(limited, job)
		} else {
			q.jobs = append(q.jobs, job)
		}
	}
	if len(limited) > 0 {
		behind := 0
		for behind < len(q.jobs) && q.jobs[behind].limited {
			behind++
		}
		q.jobs = slices.Insert(q.jobs, behind, limited...)
	}
}

func (q *queue) count(job *Job, sign int) {
	share := float64(sign) / float64(job.task.BatchSize)
	q.slots += share
	if job.limited {
		q.limited += share
	}
	q.bytes += sign * job.Bytes()
}

// take appends to batch the jobs of the next run: the first, and more of its task if that takes
// batches. The job "alone" shares its run with none.
func (q *queue) take(batch []*Job, alone *Job) []*Job {
	first := q.jobs[0]
	q.jobs[0], q.jobs = nil, q.jobs[1:]
	batch = append(batch, first)
	if first.task.batched() && first != alone {
		q.jobs = slices.DeleteFunc(q.jobs, func(job *Job) bool {
			joins := len(batch) < first.task.BatchSize && job.task == first.task && job != alone
			if joins {
				batch = append(batch, job)
			}
			return joins
		})
	}
	for _, job := range batch {
		q.count(job, -1)
	}
	if len(q.jobs) == 0 {
		*q = queue{}
	}
	return batch
}

// appetite measures how fast a worker gets through runs while it has any.
type appetite struct {
	runs      float64
	busy      time.Duration
	busySince time.Time     // zero while nothing runs
	claimTime time.Duration // what the last claim took
}

func (a *appetite) tally(now time.Time, running bool) {
	if !a.busySince.IsZero() {
		a.busy += max(now.Sub(a.busySince), 0)
	}
	a.busySince = time.Time{}
	if running {
		a.busySince = now
	}
	if a.busy > 2*aheadWindow {
		a.runs *= float64(aheadWindow) / float64(a.busy)
		a.busy = aheadWindow
	}
}

func (a *appetite) forget() { a.runs, a.busy = 0, 0 }

// ahead is how many runs the worker will start within aheadWindow, or 0 if a slot takes longer
// than that to come free. It grows with the evidence, and never leaps.
func (a *appetite) ahead(concurrency int) int {
	if ahead := int(min(a.within(aheadWindow), MaxClaim)); ahead >= concurrency {
		return ahead
	}
	return 0
}

func (a *appetite) within(d time.Duration) float64 {
	return min(a.runs*float64(d)/float64(max(a.busy, 1)), 2*a.runs)
}

// lead is how many queued runs will have started by the time that a claim sent now is back.
func (a *appetite) lead(concurrency int) float64 {
	if a.ahead(concurrency) == 0 {
		return 0
	}
	return a.within(min(a.claimTime, aheadWindow))
}

// demand is what a worker can take, in runs.
type demand struct {
	slots int
	room  int // of those, for limited jobs, which are not claimed ahead
}

// demand needs mu.
func (e *Engine) demand(now time.Time) demand {
	e.appetite.tally(now, len(e.runs) > 0)
	ahead := e.appetite.ahead(e.Concurrency)
	free := e.Concurrency - len(e.runs)
	backedUp := len(e.outcomes) > 2*MaxClaim || e.queue.bytes >= maxClaimBytes || len(e.queue.jobs) > MaxClaim
	queued := max(e.queue.slots-e.appetite.lead(e.Concurrency), 0)
	if e.stopping || backedUp || e.returning > 0 || queued > float64(ahead)/2 || (e.suspect != nil && e.suspect.onLastTrial()) {
		return demand{}
	}
	d := demand{slots: free + ahead - int(queued), room: free}
	if e.queue.slots > e.queue.limited+0.5 {
		// No slot will be seen free while quick jobs fill them, but a limited job gets the next one.
		d.room = max(e.Concurrency-int(e.queue.limited), 0)
	}
	return d
}

// giveBackQueue returns every job that hasn't started, so that they keep their order. It needs mu.
func (e *Engine) giveBackQueue() {
	if len(e.queue.jobs) > 0 {
		for _, job := range e.queue.jobs {
			job.returning = true
		}
		e.returning += len(e.queue.jobs)
		e.epoch.giveBacks++
		e.finish(e.queue.jobs)
		e.queue = queue{}
		e.drained.raise()
	}
	if e.stale != nil {
		e.stale.Stop()
		e.stale = nil
	}
}

// watchQueue gives the queue back once its oldest job has waited too long. It needs mu.
func (e *Engine) watchQueue(now time.Time) {
	if e.stale != nil || len(e.queue.jobs) == 0 {
		return
	}
	oldest := now
	for _, job := range e.queue.jobs {
		if job.lease.claimedAt.Before(oldest) {
			oldest = job.lease.claimedAt
		}
	}
	wait := staleAfter - now.Sub(oldest)
	if wait <= 0 {
		e.appetite.forget()
		e.giveBackQueue()
		return
	}
	e.stale = time.AfterFunc(wait, func() {
		e.mu.Lock()
		defer e.mu.Unlock()
		e.stale = nil
		e.watchQueue(time.Now())
	})
}
