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

// renewals is the state of the loop that renews. It is guarded by mu.
type renewals struct {
	claimSentAt time.Time // zero unless a claim is under way
	triedAt     time.Time // when a renewal was last sent
	err         error     // of the last one that ended
}

func (l *lease) alive(now time.Time) bool { return !l.lost && now.Before(l.deadline) }

// deadlineFrom leaves handlers a tenth of the lease to stop in.
func (e *Engine) deadlineFrom(sentAt time.Time) time.Time { return sentAt.Add(e.Lease - e.Lease/10) }

// joinLease needs mu.
func (e *Engine) joinLease(job *Job, sentAt, now time.Time) {
	l := e.leases[job.Lease]
	if l == nil {
		l = &lease{claimedAt: now, deadline: e.deadlineFrom(sentAt)}
		l.expiry = time.AfterFunc(l.deadline.Sub(now), func() { e.expire(l) })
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

// expire loses a lease if its deadline has passed, and logs the likely cause.
func (e *Engine) expire(l *lease) {
	e.mu.Lock()
	canceled := 0
	if !l.alive(time.Now()) {
		canceled = e.lose(l)
	}
	var cause string
	switch r := e.renewals; {
	case time.Since(l.deadline) > e.Lease/2 || r.triedAt.Before(l.deadline.Add(-e.Lease*3/4)):
		cause = "this process was suspended, or starved of CPU"
	case r.err != nil:
		cause = "renewals fail: " + r.err.Error()
	case !e.listening:
		cause = "renewals got no answer in time; if they wait for a pooler's server connections, set WorkOptions.ListenPool to a direct route"
	default:
		cause = "renewals got no answer in time, from the network or the server"
	}
	e.mu.Unlock()
	e.logLoss(canceled, cause)
}

func (e *Engine) logLoss(canceled int, cause string) {
	if canceled > 0 {
		e.Logger.Warn("pgwork: lost a lease; its running jobs are canceled, and run again", "runs", canceled, "likely_cause", cause)
	}
}

// lose cancels the runs of a lease, and returns how many. It is still renewed, if it can be, until
// their outcomes are stored. It needs mu.
func (e *Engine) lose(l *lease) (canceled int) {
	if l.lost {
		return 0
	}
	l.lost = true
	ofLease := func(job *Job) bool { return job.lease == l }
	for r := range e.runs {
		if slices.ContainsFunc(r.jobs, ofLease) {
			r.interrupt(ErrClaimLost)
			canceled++
		}
	}
	if slices.ContainsFunc(e.queue.jobs, ofLease) {
		e.giveBackQueue()
	}
	return canceled
}

func (e *Engine) renewalInterval() time.Duration { return min(e.Lease/4, 5*time.Second) }

// renewLeases runs until ctx ends.
func (e *Engine) renewLeases(ctx context.Context) {
	for Sleep(ctx, e.renewalInterval()) {
		e.mu.Lock()
		needed := len(e.leases) > 0 || e.slowClaimAge() > 0
		e.mu.Unlock()
		if needed && e.persist(ctx, e.renew) {
			e.checkCanceled.raise()
		}
	}
}

func (e *Engine) renew(ctx context.Context) error {
	sentAt := time.Now()
	e.mu.Lock()
	leases, claimAge := maps.Clone(e.leases), e.slowClaimAge()
	e.renewals.triedAt = sentAt
	e.mu.Unlock()
	answer, err := e.Store.Renew(ctx, slices.Collect(maps.Keys(leases)), claimAge)

	e.mu.Lock()
	e.renewals.err = err
	if err != nil {
		e.mu.Unlock()
		return err
	}
	canceled := 0
	for _, id := range answer.Lost {
		canceled += e.lose(leases[id])
	}
	for _, id := range answer.Renewed {
		if l := leases[id]; l != nil && l.jobs > 0 && l.alive(time.Now()) {
			l.deadline = e.deadlineFrom(sentAt)
			l.expiry.Reset(time.Until(l.deadline))
		}
	}
	e.mu.Unlock()
	e.logLoss(canceled, "the database no longer has it, as after a failover, a restore or a jump of its clock")
	return nil
}

// A lease starts at its claim, whose reply may take longer than the lease to arrive. So between
// beginClaim and endClaim, renewals also cover the leases that the worker has yet to hear of.
func (e *Engine) beginClaim() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.renewals.claimSentAt = time.Now()
}

// slowClaimAge is 0 unless a claim has been under way for long enough to need renewing. It needs mu.
func (e *Engine) slowClaimAge() time.Duration {
	if at := e.renewals.claimSentAt; !at.IsZero() && time.Since(at) > e.Lease/8 {
		return time.Since(at)
	}
	return 0
}

// endClaim returns the time from which the leases of a claim's jobs count. After a slow claim it renews
// them, since only that shows that they have lasted.
func (e *Engine) endClaim(ctx context.Context, yields []Yield) (since time.Time) {
	e.mu.Lock()
	since, e.renewals.claimSentAt = e.renewals.claimSentAt, time.Time{}
	e.mu.Unlock()
	if time.Since(since) < e.Lease/4 {
		return since
	}
	leases := map[int64]bool{}
	for _, y := range yields {
		for _, job := range y.Jobs {
			leases[job.Lease] = true
		}
	}
	for tries := 0; len(leases) > 0 && tries < 5; tries++ { // a renewal that is under way may have locked them
		sentAt := time.Now()
		answer, err := e.Store.Renew(ctx, slices.Collect(maps.Keys(leases)), 0)
		if err == nil && len(answer.Renewed) == len(leases) {
			return sentAt
		} else if len(answer.Lost) > 0 {
			return time.Now().Add(-e.Lease)
		}
		Sleep(ctx, RetryDelay(tries))
	}
	return since
}

// sendHeartbeats runs until ctx ends. With no activity to record, it may keep quiet for longer.
func (e *Engine) sendHeartbeats(ctx context.Context) {
	for last := time.Now(); Sleep(ctx, e.renewalInterval()); {
		if activity := e.takeActivity(); len(activity) > 0 || time.Since(last) >= e.IdleInterval(0) {
			if e.try(ctx, func(ctx context.Context) error { return e.Store.Heartbeat(ctx, activity) }) == nil {
				last = time.Now()
			}
		}
	}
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
