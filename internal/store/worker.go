package store

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork/internal/engine"
)

// WorkerConfig is what a worker tells the database about itself.
type WorkerConfig struct {
	// Version is that of the schema which this release was written for.
	Version     int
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
	tasks         map[string]Task
}

// NewWorker connects lazily, as the application's pool would.
func NewWorker(ctx context.Context, like *pgxpool.Pool, schema Schema, cfg WorkerConfig) (*Worker, error) {
	pool, err := PoolLike(ctx, like, 2)
	tasks := map[string]Task{}
	for _, t := range cfg.Tasks {
		tasks[t.Name] = t
	}
	return &Worker{
		WorkerConfig: cfg, tasks: tasks, schema: schema, pool: pool, id: rand.Text(),
		taskNames:     column(cfg.Tasks, func(t Task) string { return t.Name }),
		scheduleNames: column(cfg.Schedules, func(s NewSchedule) string { return s.Name }),
	}, err
}

// Close closes the worker's connections.
func (w *Worker) Close() { ClosePool(w.pool) }

// Register implements [engine.Store]. A login that is refused at the start is not retried.
func (w *Worker) Register(ctx context.Context) error {
	var now time.Time
	tx := w.begin()
	w.queueHeartbeat(tx, nil)
	tx.call("pg_catalog.clock_timestamp()", "declare_tasks", w.taskArgs()).QueryRow(into(&now))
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
		w.queueDeclaration(tx, s, 0, now)
	}
	return tx.commit(ctx)
}

func (w *Worker) queueHeartbeat(tx *pipeline, activity []engine.Activity) {
	tx.queue(`select version, oldest_client from pgwork.schema_version()`).QueryRow(func(row pgx.Row) error {
		var v Version
		if err := row.Scan(&v.Version, &v.OldestClient); err != nil {
			return err
		}
		return v.Check(w.schema, w.Version)
	})
	host, _ := os.Hostname() // only shown to operators
	tx.call("true", "register_worker", []arg{
		{"worker_id", w.id}, {"host", host}, {"pid", os.Getpid()}, {"tasks", w.taskNames}, {"schedules", w.scheduleNames},
		{"concurrency", w.Concurrency}, {"lease_for", w.Lease},
	})
	if len(activity) > 0 {
		tx.call("true", "record_activity", []arg{
			{"tasks", column(activity, func(a engine.Activity) string { return a.Task })},
			{"succeeded", column(activity, func(a engine.Activity) int64 { return a.Succeeded })},
			{"failed", column(activity, func(a engine.Activity) int64 { return a.Failed })},
			{"lags", column(activity, func(a engine.Activity) time.Duration { return a.MaxLag })},
		})
	}
}

// Renew implements [engine.Store].
func (w *Worker) Renew(ctx context.Context, leases []int64, activity []engine.Activity) (renewed []int64, err error) {
	tx := w.begin()
	w.queueHeartbeat(tx, activity)
	if len(leases) > 0 {
		tx.queue(`select pgwork.renew($1, $2)`, leases, w.Lease).QueryRow(into(&renewed))
	}
	err = tx.commit(ctx)
	return renewed, err
}

// Unregister implements [engine.Store].
func (w *Worker) Unregister(ctx context.Context, activity []engine.Activity) error {
	tx := w.begin()
	w.queueHeartbeat(tx, activity)
	tx.queue(`select pgwork.unregister_worker($1)`, w.id)
	return tx.commit(ctx)
}

// Notify sends a notification on a channel, and reports whether they are turned on.
func (w *Worker) Notify(ctx context.Context, channel string) (on bool, err error) {
	return result[bool](ctx, w, "notify", []arg{{"topic", ""}, {"channel", channel}})
}
