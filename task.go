package pgwork

import (
	"cmp"
	"context"
	"math"
	"math/rand/v2"
	"time"

	"github.com/pgwork/pgwork/internal/bounds"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/planner"
)

// Task is a kind of job, whose payload is a T that travels as JSON. The worker's copy of the
// settings decides, so they also govern jobs that were added from SQL.
type Task[T any] struct {
	// Name identifies the task in the database. It is at most 512 bytes long.
	Name string
	// MaxAttempts is how many failures make a job dead. The default is 25.
	MaxAttempts int
	// Timeout ends a run's context. The default is an hour, and a negative one is none.
	Timeout time.Duration
	// Backoff is the wait after a failed attempt, counted from 1. The default is e^attempt
	// seconds, with jitter, and at most 6 hours.
	Backoff func(attempt int) time.Duration
	// Keep is how long a succeeded job and its result stay. By default a job with a result stays an
	// hour, and any other is deleted at once.
	Keep time.Duration
}

// With returns a job of this task. The payload is marshalled at once, and may take 16 MiB.
func (t Task[T]) With(payload T) Spec {
	text, err := marshal("payload", &payload)
	return Spec{task: t.Name, payload: text, err: err}
}

// Handler is a task and the function that runs its jobs, for [Queue.Work].
type Handler struct {
	name        string
	maxAttempts int
	timeout     time.Duration
	backoff     func(attempt int) time.Duration
	keep        time.Duration
	batchSize   int
	run         func(context.Context, *runner, []*engine.Job)
}

// Handler runs the task's jobs with fn. The job succeeds if fn returns nil, and is retried if it
// returns an error or panics; see also [Permanent] and [Snooze]. The context ends on a timeout, a
// cancellation, a lost lease, or when a shutdown's grace is over.
func (t Task[T]) Handler(fn func(context.Context, *Job[T]) error) Handler {
	h := t.handler(1)
	if fn != nil {
		h.run = func(ctx context.Context, r *runner, claimed []*engine.Job) { runOne(ctx, r, claimed[0], fn) }
	}
	return h
}

// BatchHandler runs up to size of the task's jobs at a time, and doesn't wait for a batch to fill.
// A batch takes one slot of the worker's concurrency. A [BatchError] fails only some of the jobs,
// and any other error fails them all. The size is at most 5,000.
func (t Task[T]) BatchHandler(size int, fn func(context.Context, []*Job[T]) error) Handler {
	h := t.handler(size)
	if fn != nil {
		h.run = func(ctx context.Context, r *runner, claimed []*engine.Job) { runBatch(ctx, r, claimed, fn) }
	}
	return h
}

func (t Task[T]) handler(batchSize int) Handler {
	h := Handler{
		name: t.Name, maxAttempts: cmp.Or(t.MaxAttempts, bounds.DefaultMaxAttempts), timeout: max(cmp.Or(t.Timeout, time.Hour), 0),
		backoff: t.Backoff, keep: t.Keep, batchSize: batchSize,
	}
	if h.backoff == nil {
		h.backoff = defaultBackoff
	}
	return h
}

func (h Handler) check() error {
	switch {
	case h.run == nil:
		return invalid("the handler of task %q has no function", h.name)
	case h.maxAttempts < 1 || h.maxAttempts > math.MaxInt32:
		return invalid("task %q has MaxAttempts %d, which must be from 1 to %d", h.name, h.maxAttempts, math.MaxInt32)
	case h.keep < 0:
		return invalid("task %q has a negative Keep", h.name)
	case h.batchSize < 1 || h.batchSize > planner.MaxJobs:
		return invalid("task %q has batch size %d, which must be from 1 to %d", h.name, h.batchSize, planner.MaxJobs)
	}
	return checkName("task name", h.name)
}

func defaultBackoff(attempt int) time.Duration {
	const longest, jitter = 6 * 60 * 60, 0.1
	seconds := min(math.Exp(float64(attempt)), longest/(1+jitter)) * (1 - jitter + 2*jitter*rand.Float64())
	return time.Duration(seconds * float64(time.Second))
}
