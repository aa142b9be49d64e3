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

// upkeeper rescues the jobs of dead workers and removes what has expired.
type upkeeper struct {
	*Engine
	// expiredBefore is a time when the database was answering and had been for a while. A call that
	// an outage holds up still carries the time from before it.
	expiredBefore time.Time
	answeredAt    time.Time
	shakyUntil    time.Time
	lateRounds    int // since expiredBefore last moved
	more          bool
}

func (u *upkeeper) interval() time.Duration {
	return min(max(u.Lease/20, 50*time.Millisecond), 2*time.Second)
}

func (u *upkeeper) run(ctx context.Context) {
	for u.more || Sleep(ctx, u.interval()) {
		if !u.persist(ctx, u.round) {
			return
		}
	}
}

func (u *upkeeper) round(ctx context.Context) error {
	upkept, err := u.Store.Upkeep(ctx, u.expiredBefore)
	if err != nil {
		return err
	}
	now := time.Now()
	if !u.answeredAt.IsZero() && now.Sub(u.answeredAt) > u.interval()+min(u.Lease/2, time.Second) {
		if u.lateRounds++; u.lateRounds <= maxLateRounds {
			u.shakyUntil = now.Add(outageGrace)
		}
	}
	u.answeredAt, u.more = now, upkept.More
	u.mu.Lock()
	failedAt := u.failedAt
	u.mu.Unlock()
	if now.After(u.shakyUntil) && min(now.Sub(failedAt), upkept.Uptime) > outageGrace {
		u.expiredBefore, u.lateRounds = upkept.Now, 0
	}
	if upkept.Rescued > 0 {
		u.Logger.Warn("pgwork: took jobs back from a worker that stopped renewing its lease", "jobs", upkept.Rescued)
		u.Wake()
	}
	return nil
}
