package engine

import (
	"context"
	"time"
)

// run is one slot of the worker's concurrency, and the jobs that it is running. Its fields are
// written under mu.
type run struct {
	jobs      []*Job
	ctx       *runContext
	overdueAt time.Time // when its context ended or will end, if that is known
	stuck     bool
}

func (r *run) interrupt(cause error) {
	now := time.Now()
	if r.ctx.end(cause, now); r.overdueAt.IsZero() || now.Before(r.overdueAt) {
		r.overdueAt = now
	}
}

// dispatch queues newly claimed jobs and starts runs for them. The claim was sent at sentAt, in
// the given epoch.
func (e *Engine) dispatch(jobs []*Job, sentAt time.Time, sentIn epoch) {
	e.mu.Lock()
	defer e.mu.Unlock()
	now := time.Now()
	e.claimed += len(jobs)
	e.throughput.claimTime = now.Sub(sentAt)
	admitted := jobs[:0]
	for _, job := range jobs {
		e.joinLease(job, sentAt, now)
		if job.Crashes > NoCrashes {
			e.throughput.forget() // the fewer jobs share the next crash, the better
		}
		if job.Crashes >= Suspect && !e.admitSuspect(job, now) {
			continue
		}
		admitted = append(admitted, job)
	}
	e.queue.add(admitted)
	if e.stopping || sentIn.giveBacks != e.epoch.giveBacks {
		e.giveBackQueue()
	}
	for len(e.runs) < e.Concurrency {
		r := &run{}
		if !e.load(r, now) {
			break
		}
		e.runs[r] = struct{}{}
		go e.work(r)
	}
	if sentIn.controls != e.epoch.controls {
		e.giveBackQueue()
		e.checkCanceled.raise()
	}
	e.throughput.tally(now, len(e.runs) > 0)
	e.watchQueue(now)
}

// load gives a run its next jobs, and reports whether there were any. It needs mu.
func (e *Engine) load(r *run, now time.Time) bool {
	if len(e.queue.jobs) > 0 && !e.queue.jobs[0].lease.alive(now) {
		e.giveBackQueue()
	}
	if len(e.queue.jobs) == 0 {
		return false
	}
	clear(r.jobs)
	r.jobs = e.queue.take(r.jobs[:0])
	e.startClock(r, now, r.jobs[0].Crashes < Suspect)
	if len(e.queue.jobs) == 0 {
		e.queueEmptied.raise()
	}
	return true
}

// startClock gives a run a new context. It needs mu.
func (e *Engine) startClock(r *run, now time.Time, timed bool) {
	r.ctx, r.stuck = &runContext{values: e.handlerContext}, false
	if timeout := r.jobs[0].task.Timeout; timed && timeout > 0 {
		r.ctx.deadline = now.Add(timeout)
	}
	r.overdueAt = r.ctx.deadline
}

// work runs jobs until the queue is empty.
func (e *Engine) work(r *run) {
	exited := true
	defer func() {
		if exited && e.next(r) { // a handler called runtime.Goexit
			go e.work(r)
		}
	}()
	for more := true; more; more = e.next(r) {
		if r.jobs[0].Crashes < Suspect || e.prepareSuspect(r) {
			r.jobs[0].task.Run(r.ctx, r.jobs)
		}
	}
	exited = false
}

// next hands a run's outcomes to the settler and loads its next jobs. With none, the run is over.
func (e *Engine) next(r *run) bool {
	now := time.Now()
	r.ctx.end(context.Canceled, now)
	e.mu.Lock()
	defer e.mu.Unlock()
	e.throughput.runs++
	e.finish(r.jobs)
	more := e.load(r, now)
	if !more {
		delete(e.runs, r)
		e.throughput.tally(now, len(e.runs) > 0)
		e.windingDown.raise()
	}
	if !more || e.queue.slots <= e.events.refillAt {
		e.events.refillAt = -1
		e.stateChanged.raise()
	}
	return more
}

// finish hands jobs to the settler. It needs mu.
func (e *Engine) finish(jobs []*Job) {
	if len(e.outcomes) == 0 {
		e.outcomesReady.raise()
	}
	e.outcomes = append(e.outcomes, jobs...)
	for _, job := range jobs {
		job.Payload = nil
		e.unstored.add(job)
		if job.Outcome.Kind == GroupSnoozed {
			// Until this is stored, only the worker knows that the group must wait. So it claims nothing.
			job.returning = true
			e.returning++
			e.epoch.giveBacks++
			e.giveBackQueue()
		}
	}
}

// runningIDs needs mu.
func (e *Engine) runningIDs() (ids []int64) {
	for r := range e.runs {
		for _, job := range r.jobs {
			ids = append(ids, job.ID)
		}
	}
	return ids
}
