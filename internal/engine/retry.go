package engine

import (
	"context"
	"errors"
	"math/rand/v2"
	"time"
)

// try makes one call to the store, and notes what it says about the connection.
func (e *Engine) try(ctx context.Context, call func(context.Context) error) error {
	err := call(ctx)
	if err != nil && ctx.Err() != nil {
		return err
	}

	e.mu.Lock()
	was, failedBefore := e.connected, e.failed
	e.connected = err == nil
	e.failed = e.failed || err != nil
	fatal, isFatal := errors.AsType[*FatalError](err)
	if isFatal && e.fatal == nil {
		e.fatal = fatal.Err
	}
	e.mu.Unlock()

	switch {
	case isFatal:
		e.stop()
		e.windingDown.raise()
	case err != nil && (was || !failedBefore):
		e.Logger.Warn("pgwork: a database call failed; retrying", "error", err)
	case err == nil && !was && failedBefore:
		e.Logger.Info("pgwork: the database answers again")
	}
	if was != (err == nil) {
		e.statusChanged.raise()
	}
	return err
}

// persist repeats a call until it succeeds, and reports whether it did before ctx ended or the
// store failed for good.
func (e *Engine) persist(ctx context.Context, call func(context.Context) error) bool {
	for failures := 0; ctx.Err() == nil; failures++ {
		err := e.try(ctx, call)
		if _, fatal := errors.AsType[*FatalError](err); fatal || err == nil {
			return !fatal
		}
		Sleep(ctx, RetryDelay(failures))
	}
	return false
}

// RetryDelay is the pause after a number of earlier failures. It stays well below the time that
// survivors of an outage get before their jobs are rescued.
func RetryDelay(failures int) time.Duration {
	d := 5 * time.Millisecond << min(failures, 6)
	return d/2 + rand.N(d)
}

// IdleInterval is the pause between a worker's routine calls: the usual one, unless both PollInterval and Lease
// are over a minute. It then follows them, so that a database that sleeps when it is left alone can do so.
func (e *Engine) IdleInterval(usual time.Duration) time.Duration {
	if min(e.PollInterval, e.Lease) <= time.Minute {
		return usual
	}
	return min(e.PollInterval, e.Lease/4)
}

// Sleep waits for d, and reports whether ctx is still live.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}
