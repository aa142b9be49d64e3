package main

import (
	"cmp"
	"context"
	"log/slog"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
	"github.com/riverqueue/rivercontrib/otelriver"
)

type riverDriver struct {
	setup
	pool     *pgxpool.Pool
	config   river.Config
	producer *river.Client[pgx.Tx]
}

type riverArgs struct {
	payload
	kind string
}

func (a riverArgs) Kind() string { return a.kind }

func newRiver(pool *pgxpool.Pool, s setup, logger *slog.Logger) (driver, error) {
	config := river.Config{Logger: logger, FetchOnlyKnownKinds: s.Mixed, PollOnly: s.Pooler}
	if s.Tuned {
		config.FetchCooldown = time.Millisecond
		if !s.Quiet {
			config.FetchPollInterval = 5 * time.Millisecond
		}
	}
	if s.Telemetry {
		config.Middleware = append(config.Middleware, otelriver.NewMiddleware(&otelriver.MiddlewareConfig{EnableTracePropagation: true}))
	}
	producer, err := river.NewClient(riverpgxv5.New(pool), &config)
	return &riverDriver{setup: s, pool: pool, config: config, producer: producer}, err
}

func (d *riverDriver) migrate(ctx context.Context) error {
	migrator, err := rivermigrate.New(riverpgxv5.New(d.pool), &rivermigrate.Config{Logger: d.config.Logger})
	if err == nil {
		_, err = migrator.Migrate(ctx, rivermigrate.DirectionUp, nil)
	}
	return err
}

func riverParams(j job) river.InsertManyParams {
	opts := &river.InsertOpts{Priority: j.priority + 1, MaxAttempts: j.maxAttempts}
	if j.delay > 0 {
		opts.ScheduledAt = time.Now().Add(j.delay)
	}
	return river.InsertManyParams{Args: riverArgs{j.payload, j.task}, InsertOpts: opts}
}

func (d *riverDriver) enqueueMany(ctx context.Context, jobs []job) (err error) {
	params := make([]river.InsertManyParams, len(jobs))
	for i, j := range jobs {
		params[i] = riverParams(j)
	}
	if d.Tuned {
		_, err = d.producer.InsertManyFast(ctx, params)
	} else {
		_, err = d.producer.InsertMany(ctx, params)
	}
	return err
}

func (d *riverDriver) enqueue(ctx context.Context, tx pgx.Tx, j job) (err error) {
	p := riverParams(j)
	if tx != nil {
		_, err = d.producer.InsertTx(ctx, tx, p.Args, p.InsertOpts)
	} else {
		_, err = d.producer.Insert(ctx, p.Args, p.InsertOpts)
	}
	return err
}

func (d *riverDriver) work(ctx context.Context, handle func(payload) error) error {
	worker := river.WorkFunc(func(ctx context.Context, j *river.Job[riverArgs]) error {
		if err := handle(j.Args.payload); err != nil || !d.Complete {
			return err
		}
		return pgx.BeginFunc(ctx, d.pool, func(tx pgx.Tx) error {
			_, err := river.JobCompleteTx[*riverpgxv5.Driver](ctx, tx, j)
			return err
		})
	})
	config := d.config
	config.Workers = river.NewWorkers()
	for _, name := range d.taskNames() {
		river.AddWorkerArgs(config.Workers, riverArgs{kind: name}, worker)
	}
	maxWorkers := 100 // River has no default; its documentation uses this
	if d.Tuned {
		maxWorkers = 2000
	}
	config.Queues = map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: cmp.Or(d.Concurrency, maxWorkers)}}
	client, err := river.NewClient(riverpgxv5.New(d.pool), &config)
	if err != nil {
		return err
	}
	graceful := context.WithoutCancel(ctx)
	if err := client.Start(graceful); err != nil {
		return err
	}
	<-ctx.Done()
	return client.Stop(graceful)
}
