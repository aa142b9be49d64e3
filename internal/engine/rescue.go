package engine

import (
	"context"
	"time"
)

const (
	// outageGrace is how long workers get, after an outage, to renew their leases and store their
	// outcomes before anything is rescued from them.
	outageGrace = 2 * time.Second
	// An answer that is late, or follows a failure, may be the end of an outage. More than maxSetbacks
	// of them, with no calm between, are a slow or flaky database, where rescue has to go on.
	maxSetbacks = 3
)

// rescuer is the loop that frees the jobs of dead workers. It judges outages by its own calls alone,
// since another call may keep failing for reasons of its own.
type rescuer struct {
	*Engine
	// expiredBefore is a time when the database was answering and had been for a while. A call that
	// an outage holds up still carries the time from before it.
	expiredBefore time.Time
	answeredAt    time.Time
	unanswered    bool // a call has failed since
	shakyUntil    time.Time
	setbacks      int // since expiredBefore last moved
	// behind says that the last round left expired leases alone.
	behind bool
}

func (r *rescuer) interval() time.Duration {
	return r.IdleInterval(min(max(r.Lease/20, 50*time.Millisecond), 2*time.Second))
}

// catchUp rescues what has expired before a worker starts, and reports whether ctx is still live. Only
// a worker that is to stop when idle waits out the grace for that; any other comes back to it.
func (r *rescuer) catchUp(ctx context.Context) bool {
	r.mu.Lock()
	r.unanswered = r.failed
	r.mu.Unlock()
	if r.UntilIdle {
		for r.persist(ctx, r.round) && r.behind && r.expiredBefore.IsZero() {
			Sleep(ctx, min(r.interval(), outageGrace/8))
		}
	} else {
		_ = r.try(ctx, r.round) // run tries again
	}
	if r.behind && !r.expiredBefore.IsZero() { // so far it has only learned the time
		_ = r.try(ctx, r.round)
	}
	return ctx.Err() == nil
}

func (r *rescuer) run(ctx context.Context) {
	for Sleep(ctx, r.interval()) {
		if !r.persist(ctx, r.round) {
			return
		}
	}
}

func (r *rescuer) round(ctx context.Context) error {
	rescued, err := r.Store.Rescue(ctx, r.expiredBefore)
	if err != nil {
		r.unanswered = true
		return err
	}
	now := time.Now()
	if r.unanswered || !r.answeredAt.IsZero() && now.Sub(r.answeredAt) > r.interval()+min(r.Lease/2, time.Second) {
		if r.setbacks++; r.setbacks <= maxSetbacks {
			r.shakyUntil = now.Add(outageGrace)
		}
	}
	r.answeredAt, r.unanswered, r.behind = now, false, rescued.Expired
	if now.After(r.shakyUntil) && rescued.Uptime > outageGrace {
		r.expiredBefore, r.setbacks = rescued.Now, 0
	}
	if rescued.Jobs > 0 {
		r.Logger.Warn("pgwork: took jobs back from a worker that stopped renewing its lease", "jobs", rescued.Jobs)
	}
	if rescued.Frozen > 0 {
		r.Logger.Warn("pgwork: ended the transaction of a worker that stopped in the middle of a call", "transactions", rescued.Frozen)
	}
	if rescued.Jobs+rescued.Frozen > 0 {
		r.Wake("")
	}
	return nil
}
