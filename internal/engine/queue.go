package engine

import (
	"slices"
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

// staleAfter is how long a claimed job may wait for a slot before it is given back.
const staleAfter = 50 * time.Millisecond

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
	q.bytes += sign * job.bytes()
}

// take appends to batch the jobs of the next run: the first, and more of its task if that takes
// batches. A suspect shares its run with none.
func (q *queue) take(batch []*Job) []*Job {
	first := q.jobs[0]
	q.jobs[0], q.jobs = nil, q.jobs[1:]
	batch = append(batch, first)
	if first.task.batched() && first.Crashes < Suspect {
		q.jobs = slices.DeleteFunc(q.jobs, func(job *Job) bool {
			joins := len(batch) < first.task.BatchSize && job.task == first.task && job.Crashes < Suspect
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

// demand is what the worker can take now. It needs mu.
func (e *Engine) demand(now time.Time) planner.Demand {
	e.throughput.tally(now, len(e.runs) > 0)
	ahead := e.throughput.ahead(e.Concurrency)
	free := e.Concurrency - len(e.runs)
	backedUp := e.unstored.full() || e.queue.bytes >= planner.MaxBytes || len(e.queue.jobs) > planner.MaxJobs
	queued := max(e.queue.slots-e.throughput.lead(e.Concurrency), 0)
	if e.stopping || backedUp || e.returning > 0 || queued > float64(ahead)/2 || e.lastChance {
		return planner.Demand{}
	}
	d := planner.Demand{Slots: free + ahead - int(queued), Room: free}
	if e.queue.slots > e.queue.limited+0.5 {
		// No slot will be seen free while quick jobs fill them, but a limited job gets the next one.
		d.Room = max(e.Concurrency-int(e.queue.limited), 0)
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
		e.queueEmptied.raise()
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
		e.throughput.forget()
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
