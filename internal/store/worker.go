package store

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork/internal/engine"
)

// WorkerConfig is what a worker tells the database about itself.
type WorkerConfig struct {
	Tasks       []Task
	Concurrency int
	Lease       time.Duration
	Schedules   []NewSchedule
}

// Task is a task as a worker declares it.
type Task struct {
	Name        string
	MaxAttempts int
	Keep        time.Duration
}

// Worker is an [engine.Store] on two connections of its own.
type Worker struct {
	WorkerConfig
	schema        Schema
	pool          *pgxpool.Pool
	id            string
	taskNames     []string
	scheduleNames []string
	promotions    int
}

// NewWorker connects lazily, as the application's pool would.
func NewWorker(ctx context.Context, like *pgxpool.Pool, schema Schema, cfg WorkerConfig) (*Worker, error) {
	pool, err := PoolLike(ctx, like, 2)
	return &Worker{
		WorkerConfig: cfg, schema: schema, pool: pool, id: rand.Text(),
		taskNames:     column(cfg.Tasks, func(t Task) string { return t.Name }),
		scheduleNames: column(cfg.Schedules, func(s NewSchedule) string { return s.Name }),
	}, err
}

// PoolLike returns a new pool with another's settings and hooks, and at most size connections.
func PoolLike(ctx context.Context, like *pgxpool.Pool, size int32) (*pgxpool.Pool, error) {
	cfg := like.Config()
	cfg.MaxConns, cfg.MinConns, cfg.MinIdleConns = size, 0, 0
	cfg.ConnConfig.OnNotification = nil
	cfg.ConnConfig.BuildContextWatcherHandler = func(c *pgconn.PgConn) ctxwatch.Handler { // deadlines must hold
		return &pgconn.DeadlineContextWatcherHandler{Conn: c.Conn()}
	}
	if cfg.ConnConfig.ConnectTimeout == 0 { // an attempt keeps its place in the pool until it ends
		cfg.ConnConfig.ConnectTimeout = 10 * time.Second
	}
	// Every call here is retried, so a ping would only add a round trip.
	cfg.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	return pgxpool.NewWithConfig(context.WithoutCancel(ctx), cfg)
}

// ClosePool closes a pool, but doesn't wait long for connections on a dead network.
func ClosePool(pool *pgxpool.Pool) {
	closed := make(chan struct{})
	go func() {
		pool.Close()
		close(closed)
	}()
	select {
	case <-closed:
	case <-time.After(time.Second):
	}
}

// Close closes the worker's connections.
func (w *Worker) Close() { ClosePool(w.pool) }

// pipeline is a READ COMMITTED transaction that is sent whole, so that the server finishes it even
// if the worker freezes.
type pipeline struct {
	w     *Worker
	batch pgx.Batch
}

func (w *Worker) begin() *pipeline {
	p := &pipeline{w: w}
	p.batch.Queue("begin isolation level read committed")
	return p
}

func (p *pipeline) queue(statement string, args ...any) *pgx.QueuedQuery {
	return p.batch.Queue(p.w.schema.SQL(statement), args...)
}

func into(dest ...any) func(pgx.Row) error {
	return func(row pgx.Row) error { return row.Scan(dest...) }
}

// commit sends the transaction. A connection that failed is dropped, as it may have turned read-only.
func (p *pipeline) commit(ctx context.Context) error {
	p.batch.Queue("commit")
	conn, err := p.w.pool.Acquire(ctx)
	if err == nil {
		defer conn.Release()
		if err = conn.SendBatch(ctx, &p.batch).Close(); HasCode(err, codeLockTimeout) {
			_, _ = conn.Exec(ctx, "rollback") // if this fails too, the pool drops the connection
		}
	}
	if Hopeless(err) {
		return &engine.FatalError{Err: p.w.schema.Explain(err)}
	}
	return p.w.schema.Explain(err)
}

// call runs one statement that returns one row.
func (w *Worker) call(ctx context.Context, statement string, args []any, dest ...any) error {
	tx := w.begin()
	tx.queue(statement, args...).QueryRow(into(dest...))
	return tx.commit(ctx)
}

// Register implements [engine.Store]. A login that is refused at the start is not retried.
func (w *Worker) Register(ctx context.Context) error {
	var now time.Time
	tx := w.begin()
	w.queueSignOfLife(tx, nil)
	tx.queue(`select pgwork.declare_tasks($1, $2, $3), pg_catalog.clock_timestamp()`, w.taskNames,
		column(w.Tasks, func(t Task) int { return t.MaxAttempts }),
		column(w.Tasks, func(t Task) time.Duration { return t.Keep })).QueryRow(into(nil, &now))
	err := tx.commit(ctx)
	if HasCode(err, classLogin, codeNoDatabase) {
		return &engine.FatalError{Err: fmt.Errorf("pgwork: check the connection settings: %w", err)}
	}
	if err != nil || len(w.Schedules) == 0 {
		return err
	}

	tx = w.begin()
	tx.queue(`set local lock_timeout = '1s'`)
	for _, s := range w.Schedules {
		tx.queue(setSchedule, s.args(true, now)...)
	}
	return tx.commit(ctx)
}

func (w *Worker) queueSignOfLife(tx *pipeline, activity []engine.Activity) {
	tx.queue(`select version, oldest_client from pgwork.schema_version()`).QueryRow(func(row pgx.Row) error {
		var v Version
		if err := row.Scan(&v.Version, &v.OldestClient); err != nil {
			return err
		}
		return v.Check(w.schema, ClientVersion)
	})
	host, _ := os.Hostname() // only shown to operators
	tx.queue(`select pgwork.register_worker($1, $2, $3, $4, $5, $6, $7)`,
		w.id, host, os.Getpid(), w.taskNames, w.scheduleNames, w.Concurrency, w.Lease)
	if len(activity) > 0 {
		tx.queue(`select pgwork.record_activity($1, $2, $3, $4)`,
			column(activity, func(a engine.Activity) string { return a.Task }),
			column(activity, func(a engine.Activity) int64 { return a.Succeeded }),
			column(activity, func(a engine.Activity) int64 { return a.Failed }),
			column(activity, func(a engine.Activity) time.Duration { return a.MaxLag }))
	}
}

// Renew implements [engine.Store].
func (w *Worker) Renew(ctx context.Context, leases []int64, activity []engine.Activity) (renewed []int64, err error) {
	tx := w.begin()
	w.queueSignOfLife(tx, activity)
	if len(leases) > 0 {
		tx.queue(`select pgwork.renew($1, $2)`, leases, w.Lease).QueryRow(into(&renewed))
	}
	err = tx.commit(ctx)
	return renewed, err
}

// Unregister implements [engine.Store].
func (w *Worker) Unregister(ctx context.Context, activity []engine.Activity) error {
	tx := w.begin()
	w.queueSignOfLife(tx, activity)
	tx.queue(`select pgwork.unregister_worker($1)`, w.id)
	return tx.commit(ctx)
}

// Upkeep implements [engine.Store].
func (w *Worker) Upkeep(ctx context.Context, expiredBefore time.Time) (u engine.Upkept, err error) {
	var started time.Time
	err = w.call(ctx, `select pgwork.rescue($1), pgwork.sweep($2), pg_catalog.now(), pg_catalog.pg_postmaster_start_time()`,
		[]any{expiredBefore, w.taskNames}, &u.Rescued, &u.More, &u.Now, &started)
	u.Uptime = u.Now.Sub(started)
	return u, err
}

// Notify sends a notification on a channel, and reports whether they are turned on.
func (w *Worker) Notify(ctx context.Context, channel string) (on bool, err error) {
	err = w.call(ctx, `select pgwork.notify('', $1)`, []any{channel}, &on)
	return on, err
}

// Steps returns the stored results of a job's steps.
func (w *Worker) Steps(ctx context.Context, id int64) (map[string]string, error) {
	var names, results []string
	err := w.call(ctx, `select array_agg(name), array_agg(result::text) from pgwork.stored_steps($1)`, []any{id}, &names, &results)
	steps := make(map[string]string, len(names))
	for i, name := range names {
		steps[name] = results[i]
	}
	return steps, err
}

// StoreStep stores a step's result, or returns false if the lease no longer holds the job.
func (w *Worker) StoreStep(ctx context.Context, job *engine.Job, name, result string) (stored bool, err error) {
	err = w.call(ctx, `select pgwork.store_step($1, $2, $3, $4::text::json)`, []any{job.ID, job.Lease, name, result}, &stored)
	return stored, err
}
