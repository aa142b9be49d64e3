package pgwork

import (
	"context"
	"slices"

	"github.com/pgwork/pgwork/internal/engine"
)

// Middleware wraps enqueues and runs, for tracing, metrics, or values in the context. Either field
// may be nil.
type Middleware struct {
	// Enqueue wraps each call that adds jobs from Go. It may pass next changed copies, in a slice of
	// its own. Jobs from [Job.Then] and from schedules are stored later, so their receipts are zero.
	Enqueue func(ctx context.Context, jobs []Spec, next EnqueueFunc) ([]Receipt, error)
	// Run wraps each call of a handler: one job, or a batch. What it returns is the outcome. A
	// handler's panic reaches it as an error.
	Run func(ctx context.Context, jobs []*JobInfo, next func(context.Context) error) error
}

// EnqueueFunc is the rest of an enqueue, as [Middleware] sees it.
type EnqueueFunc = func(ctx context.Context, jobs []Spec) ([]Receipt, error)

func (q *Queue) wrapEnqueue(ctx context.Context, jobs []Spec, call EnqueueFunc) ([]Receipt, error) {
	for _, m := range slices.Backward(q.middleware) {
		if next := call; m.Enqueue != nil {
			call = func(ctx context.Context, jobs []Spec) ([]Receipt, error) { return m.Enqueue(ctx, jobs, next) }
		}
	}
	return call(ctx, jobs)
}

func (q *Queue) wrapRun(ctx context.Context, jobs []*JobInfo, call func(context.Context) error) (err error) {
	defer recoverTo(&err)
	for _, m := range slices.Backward(q.middleware) {
		if next := call; m.Run != nil {
			call = func(ctx context.Context) error { return m.Run(ctx, jobs, next) }
		}
	}
	return call(ctx)
}

// prepare passes jobs that a worker will enqueue through the middleware, and encodes them.
func (q *Queue) prepare(ctx context.Context, specs []Spec) (jobs []engine.NewJob, err error) {
	if len(specs) == 0 {
		return nil, nil
	}
	defer recoverTo(&err)
	if _, err = q.wrapEnqueue(ctx, specs, func(_ context.Context, specs []Spec) (_ []Receipt, err error) {
		jobs, err = newJobs(specs)
		return make([]Receipt, len(specs)), err
	}); err != nil {
		return nil, err
	}
	return jobs, nil
}
