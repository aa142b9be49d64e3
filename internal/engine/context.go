package engine

import (
	"context"
	"sync"
	"time"
)

// runContext is a run's context. Its timer and channel cost as much as the rest of a job's way
// through the worker, so they are made only if the handler uses them.
type runContext struct {
	values   context.Context //nolint:containedctx // it is a context
	deadline time.Time       // zero for none; set before the handler starts

	mu      sync.Mutex
	cause   error
	early   bool            // it was ended before its deadline
	real    context.Context //nolint:containedctx // it is a context
	endReal func(cause error)
}

func (c *runContext) Deadline() (time.Time, bool) { return c.deadline, !c.deadline.IsZero() }
func (c *runContext) Done() <-chan struct{}       { return c.realized().Done() }
func (c *runContext) Err() error                  { return c.realized().Err() }
func (c *runContext) Value(key any) any           { return c.realized().Value(key) }

func (c *runContext) realized() context.Context {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.real != nil {
		return c.real
	}
	ctx, cancel := context.WithCancelCause(c.values)
	if c.early {
		cancel(c.cause)
	}
	if !c.deadline.IsZero() {
		var stop context.CancelFunc
		ctx, stop = context.WithDeadline(ctx, c.deadline)
		_ = stop // canceling its parent stops it
	}
	c.real, c.endReal = ctx, cancel
	return ctx
}

// end cancels the context, unless an earlier call has.
func (c *runContext) end(cause error, now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.cause != nil {
		return
	}
	c.cause, c.early = cause, c.deadline.IsZero() || now.Before(c.deadline)
	if c.real != nil {
		c.endReal(cause)
	}
}

// WasInterrupted reports whether the worker ended the context that it gave to [Task.Run], before the
// run's own timeout.
func WasInterrupted(ctx context.Context) bool {
	c := ctx.(*runContext)
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.early
}
