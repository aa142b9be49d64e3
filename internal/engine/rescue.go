package engine

import (
	"context"
	"time"
)

const (
	// outageGrace is how long workers get, after an outage, to renew their leases and store their
	// outcomes before anything is rescued from them.
	outageGrace = 2 * time.Second
	// A late answer may be the end of an outage. More than maxLateRounds are a slow database.
	maxLateRounds = 3
)

// rescuer is the loop that frees the jobs of dead workers.
type rescuer struct {
	*Engine
	// expiredBefore is a time when the database was answering and had been for a while. A call that
	// an outage holds up still carries the time from before it.
	expiredBefore time.Time
	answeredAt    time.Time
	shakyUntil    time.Time
	lateRounds    int // since expiredBefore last moved
}

func (r *rescuer) interval() time.Duration {
	return min(max(r.Lease/20, 50*time.Millisecond), 2*time.Second)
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
		return err
	}
	now := time.Now()
	if !r.answeredAt.IsZero() && now.Sub(r.answeredAt) > r.interval()+min(r.Lease/2, time.Second) {
		if r.lateRounds++; r.lateRounds <= maxLateRounds {
			r.shakyUntil = now.Add(outageGrace)
		}
	}
	r.answeredAt = now
	r.mu.Lock()
	failedAt := r.failedAt
	r.mu.Unlock()
	if now.After(r.shakyUntil) && min(now.Sub(failedAt), rescued.Uptime) > outageGrace {
		r.expiredBefore, r.lateRounds = rescued.Now, 0
	}
	if rescued.Jobs > 0 {
		r.Logger.Warn("pgwork: took jobs back from a worker that stopped renewing its lease", "jobs", rescued.Jobs)
		r.Wake("")
	}
	return nil
}
