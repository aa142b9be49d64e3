package engine

import (
	"context"
	"math/rand/v2"
	"time"
)

// suspectWeight is how many slots a suspect counts for, among suspects.
func (e *Engine) suspectWeight(job *Job) int {
	switch job.Crashes {
	case Suspect:
		return 2
	case LikelySuspect:
		return 4
	}
	return e.Concurrency
}

// admitSuspect makes room for a suspect that has been claimed, or else puts it off. It needs mu.
func (e *Engine) admitSuspect(job *Job, now time.Time) bool {
	if weight := e.suspectWeight(job); e.suspects == 0 || e.suspects+weight <= e.Concurrency {
		job.suspectWeight = weight
		e.suspects += weight
		e.lastChance = job.Crashes == LastChance
		return true
	}
	job.Outcome.Delay = 100*time.Millisecond + rand.N(time.Second)
	e.postponedUntil = now.Add(1200 * time.Millisecond)
	e.finish([]*Job{job})
	return false
}

// dismissSuspect frees the room of a job that has left the worker, if it had any. It needs mu.
func (e *Engine) dismissSuspect(job *Job) {
	if e.suspects -= job.suspectWeight; e.suspects == 0 {
		e.lastChance = false
	}
}

// prepareSuspect counts a crash against a suspect, to be taken back if it survives its run, and reports
// whether the run may start.
func (e *Engine) prepareSuspect(r *run) bool {
	job := r.jobs[0]
	for job.Crashes == LastChance {
		e.mu.Lock()
		alone, stopping := e.claimed == 1, e.stopping
		e.mu.Unlock()
		if stopping {
			return false
		} else if alone {
			break
		}
		select {
		case <-e.outcomesStored:
		case <-r.ctx.Done():
			return false
		}
	}
	counted := false
	_ = e.try(r.ctx, func(ctx context.Context) (err error) { // without it the job simply goes back
		counted, err = e.Store.CountCrash(ctx, job)
		return err
	})
	e.mu.Lock()
	defer e.mu.Unlock()
	if counted && r.ctx.Err() == nil {
		r.ctx.end(context.Canceled, time.Now())
		e.startClock(r, time.Now(), true)
	}
	return counted
}
