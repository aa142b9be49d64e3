package main

import (
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/otelpgwork"
)

type pgworkDriver struct {
	setup
	pool  *pgxpool.Pool
	queue *pgwork.Queue
}

func newPgwork(pool *pgxpool.Pool, s setup, logger *slog.Logger) (driver, error) {
	opts := &pgwork.Options{Logger: logger}
	if s.Telemetry {
		opts.Middleware = append(opts.Middleware, otelpgwork.Middleware(nil))
	}
	queue, err := pgwork.New(pool, opts)
	return &pgworkDriver{setup: s, pool: pool, queue: queue}, err
}

func (d *pgworkDriver) migrate(ctx context.Context) error { return d.queue.Migrate(ctx) }

func pgworkSpec(j job) pgwork.Spec {
	spec := pgwork.Task[payload]{Name: j.task}.With(j.payload)
	if j.priority != 0 {
		spec = spec.Priority(j.priority)
	}
	if j.maxAttempts > 0 {
		spec = spec.MaxAttempts(j.maxAttempts)
	}
	if j.delay > 0 {
		spec = spec.Delay(j.delay)
	}
	if j.lane != "" {
		spec = spec.Lane(j.lane)
	}
	if j.group != "" {
		spec = spec.Group(j.group)
	}
	if j.key != "" {
		spec = spec.Debounce(j.key) // as graphile-worker's default key mode
	}
	return spec
}

func (d *pgworkDriver) enqueueMany(ctx context.Context, jobs []job) error {
	specs := make([]pgwork.Spec, len(jobs))
	for i, j := range jobs {
		specs[i] = pgworkSpec(j)
	}
	_, err := d.queue.EnqueueMany(ctx, d.pool, specs)
	return err
}

func (d *pgworkDriver) enqueue(ctx context.Context, tx pgx.Tx, j job) error {
	var db pgwork.DB = d.pool
	if tx != nil {
		db = tx
	}
	_, err := d.queue.Enqueue(ctx, db, pgworkSpec(j))
	return err
}

func (d *pgworkDriver) work(ctx context.Context, handle func(payload) error) error {
	run := func(ctx context.Context, j *pgwork.Job[payload]) error {
		if !j.Tick.IsZero() {
			j.Payload.At = j.Tick.UnixMicro()
		}
		if err := handle(j.Payload); err != nil || !d.Complete {
			return err
		}
		return pgx.BeginFunc(ctx, d.pool, func(tx pgx.Tx) error { return j.Complete(ctx, tx) })
	}
	var handlers []pgwork.Handler
	for _, name := range d.taskNames() {
		task := pgwork.Task[payload]{Name: name}
		if d.Keep {
			task.Keep = time.Hour
		}
		handlers = append(handlers, task.Handler(run))
	}
	return d.queue.Work(ctx, &pgwork.WorkOptions{Concurrency: d.Concurrency}, handlers...)
}
