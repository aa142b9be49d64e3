package pgwork

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/schema"
	"github.com/pgwork/pgwork/internal/store"
)

// WorkOptions configure a worker. A zero field takes its default.
type WorkOptions struct {
	// Concurrency is how many handlers run at once. The default is 10.
	Concurrency int
	// PollInterval is how often a worker looks for jobs when no notification tells it to. The
	// default is a second.
	PollInterval time.Duration
	// Lease is how long a silent worker keeps its jobs. The default is 30 s, and the least 100 ms.
	Lease time.Duration
	// ShutdownGrace is how long running handlers keep a live context once Work's has ended. The
	// default is 20 s.
	ShutdownGrace time.Duration
	// ListenPool gives the settings for a direct connection, to LISTEN and to renew leases on, where the
	// queue's pool goes through a transaction pooler. No connection is taken from it.
	ListenPool *pgxpool.Pool
	// OnStatus is told of changes, from one goroutine. It should return promptly.
	OnStatus func(Status)
	// Schedules fire for as long as a live worker declares them. The newest such worker's declaration counts.
	Schedules []Schedule
}

// Status is a worker's health, for probes.
type Status struct {
	// Connected says that the last call to the database succeeded.
	Connected bool
	// Listening says that notifications arrive. Without them the worker polls.
	Listening bool
	// Stopping says that the worker claims no more jobs.
	Stopping bool
	// Running is how many jobs are in handlers, sampled ten times a second.
	Running int
	// Stuck holds the ids of jobs whose handlers run on although their context has ended.
	Stuck []int64
}

// Work runs jobs until ctx ends. It then lets running handlers finish, stores their outcomes and
// returns nil. It outlives outages, and returns early only for what waiting can't mend. It also
// returns an error if a handler ignores the end of the shutdown grace, or if outcomes could not be
// stored by then. It opens at most three connections, with the settings of the queue's pool, and
// shares them with the pool's other workers.
func (q *Queue) Work(ctx context.Context, opts *WorkOptions, handlers ...Handler) error {
	return q.work(ctx, opts, handlers, false)
}

// WorkUntilIdle is like [Queue.Work], but also returns once none of its jobs is running and none can
// start now.
func (q *Queue) WorkUntilIdle(ctx context.Context, opts *WorkOptions, handlers ...Handler) error {
	return q.work(ctx, opts, handlers, true)
}

func (q *Queue) work(ctx context.Context, given *WorkOptions, handlers []Handler, untilIdle bool) error {
	opts, err := given.withDefaults()
	if err != nil {
		return err
	}
	declared := store.WorkerConfig{Version: schema.Current.Version, Concurrency: opts.Concurrency, Lease: opts.Lease}
	if declared.Tasks, err = declareTasks(handlers); err != nil {
		return err
	}
	if declared.Schedules, err = declareSchedules(opts.Schedules); err != nil {
		return err
	}
	db := store.NewWorker(q.pool, cmp.Or(opts.ListenPool, q.pool), q.client.Schema, declared)
	defer db.Close()

	cfg := engine.Config{
		Store: db, Concurrency: opts.Concurrency, PollInterval: opts.PollInterval, Lease: opts.Lease,
		ShutdownGrace: opts.ShutdownGrace, UntilIdle: untilIdle, Logger: q.logger,
		FireSchedules: (&ticker{queue: q, store: db, failed: map[string]bool{}}).fire,
	}
	if opts.OnStatus != nil {
		cfg.OnStatus = func(s engine.Status) { opts.OnStatus(Status(s)) }
	}
	steps := &engine.Steps{Store: db}
	for _, h := range handlers {
		r := &runner{h, q, db, steps}
		cfg.Tasks = append(cfg.Tasks, &engine.Task{
			Name: h.name, BatchSize: h.batchSize, Timeout: h.timeout,
			Run: func(ctx context.Context, jobs []*engine.Job) { h.run(ctx, r, jobs) },
		})
	}
	e := engine.New(cfg)
	return e.Run(ctx, (&listener{engine: e, store: db, channel: q.Schema(), logger: q.logger}).run)
}

func (o *WorkOptions) withDefaults() (WorkOptions, error) {
	opts := *cmp.Or(o, &WorkOptions{})
	opts.Concurrency = cmp.Or(opts.Concurrency, 10)
	opts.PollInterval = cmp.Or(opts.PollInterval, time.Second)
	opts.Lease = cmp.Or(opts.Lease, 30*time.Second)
	opts.ShutdownGrace = cmp.Or(opts.ShutdownGrace, 20*time.Second)
	switch {
	case opts.Concurrency < 0 || opts.Concurrency > 1_000_000:
		return opts, invalid("Concurrency is %d, and must be from 1 to a million", opts.Concurrency)
	case opts.PollInterval < 0:
		return opts, invalid("PollInterval is negative")
	case opts.ShutdownGrace < 0:
		return opts, invalid("ShutdownGrace is negative")
	case opts.Lease < 100*time.Millisecond:
		return opts, invalid("Lease is %s, and must be at least 100ms", opts.Lease)
	}
	return opts, nil
}

func declareTasks(handlers []Handler) (tasks []store.Task, err error) {
	if len(handlers) == 0 {
		return nil, invalid("there are no handlers: pass Work at least one Task.Handler")
	}
	seen := map[string]bool{}
	for _, h := range handlers {
		if err := h.check(); err != nil {
			return nil, err
		} else if seen[h.name] {
			return nil, invalid("task %q has two handlers", h.name)
		}
		seen[h.name] = true
		tasks = append(tasks, store.Task{Name: h.name, MaxAttempts: h.maxAttempts, Keep: h.keep})
	}
	return tasks, nil
}
