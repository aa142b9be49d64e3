package engine

import (
	"context"
	"maps"
	"slices"
	"time"
)

// lease is this worker's view of one claim. It is guarded by mu.
type lease struct {
	claimedAt time.Time
	// deadline comes before the store's expiry, as it counts from when the claim or renewal was sent.
	deadline time.Time
	expiry   *time.Timer
	lost     bool
	jobs     int // claimed, and not yet settled
	settling int // of those, in the settler's batch

	steps leaseSteps // guards itself
}

func (l *lease) alive(now time.Time) bool { return !l.lost && now.Before(l.deadline) }

// deadlineFrom leaves handlers a tenth of the lease to stop in.
func (e *Engine) deadlineFrom(sentAt time.Time) time.Time { return sentAt.Add(e.Lease - e.Lease/10) }

// joinLease needs mu.
func (e *Engine) joinLease(job *Job, sentAt, now time.Time) {
	l := e.leases[job.Lease]
	if l == nil {
		l = &lease{claimedAt: now, deadline: e.deadlineFrom(sentAt)}
		l.expiry = time.AfterFunc(l.deadline.Sub(now), func() {
			e.mu.Lock()
			defer e.mu.Unlock()
			if !l.alive(time.Now()) {
				e.lose(l)
			}
		})
		e.leases[job.Lease] = l
	}
	l.jobs++
	job.lease = l
}

// leaveLease needs mu.
func (e *Engine) leaveLease(job *Job) {
	if job.lease.jobs--; job.lease.jobs == 0 {
		job.lease.expiry.Stop()
		delete(e.leases, job.Lease)
	}
}

// lose cancels the runs of a lease. It is still renewed, if it can be, until their outcomes are
// stored. It needs mu.
func (e *Engine) lose(l *lease) {
	if l.lost {
		return
	}
	l.lost = true
	ofLease := func(job *Job) bool { return job.lease == l }
	for r := range e.runs {
		if slices.ContainsFunc(r.jobs, ofLease) {
			r.interrupt(ErrClaimLost)
		}
	}
	if slices.ContainsFunc(e.queue.jobs, ofLease) {
		e.giveBackQueue()
	}
}

// renewLeases runs until ctx ends. Each renewal is also the worker's sign of life.
func (e *Engine) renewLeases(ctx context.Context) {
	for Sleep(ctx, min(e.Lease/4, 5*time.Second)) && e.persist(ctx, e.renew) {
		e.checkCanceled.raise()
	}
}

func (e *Engine) renew(ctx context.Context) error {
	e.mu.Lock()
	leases := maps.Clone(e.leases)
	e.mu.Unlock()
	sentAt := time.Now()
	ids, err := e.Store.Renew(ctx, slices.Collect(maps.Keys(leases)), e.takeActivity())
	if err != nil {
		return err
	}
	renewed := setOf(ids)
	e.mu.Lock()
	defer e.mu.Unlock()
	for id, l := range leases {
		if !renewed[id] || !l.alive(time.Now()) {
			e.lose(l)
		} else if l.jobs > 0 {
			l.deadline = e.deadlineFrom(sentAt)
			l.expiry.Reset(time.Until(l.deadline))
		}
	}
	return nil
}

// unregister is a courtesy: a worker that can't say goodbye expires.
func (e *Engine) unregister() {
	e.mu.Lock()
	connected := e.connected
	e.mu.Unlock()
	if connected {
		ctx, cancel := context.WithTimeout(e.handlerContext, time.Second)
		defer cancel()
		_ = e.Store.Unregister(ctx, e.takeActivity())
	}
}
