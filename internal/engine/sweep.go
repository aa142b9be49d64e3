package engine

import (
	"context"
	"time"
)

// sweepFailures is how many sweeps in a row must fail, while other calls succeed, to be worth a warning.
const sweepFailures = 3

// sweep is the loop that removes what has expired. Nothing waits for it, and its failures say nothing
// of the worker's health. A backlog that it has begun outlasts "working", so that a worker that
// stops when it is idle clears that too.
func (e *Engine) sweep(ctx, working context.Context, interval time.Duration) {
	for failures := 0; ; {
		more, err := e.Store.Sweep(ctx)
		e.mu.Lock()
		connected := e.connected
		e.swept = e.swept || !more
		e.mu.Unlock()
		e.stateChanged.raise()
		if err == nil || !connected {
			failures = 0
		} else if failures++; failures == sweepFailures {
			e.Logger.Warn("pgwork: can't remove expired jobs; retrying", "error", err)
		}
		if !more && !Sleep(working, interval) {
			return
		}
	}
}
