package store

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"sync/atomic"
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

// Worker is an [engine.Store] on connections that it shares with the other workers of its pool.
type Worker struct {
	WorkerConfig
	schema        Schema
	pool          *sharedPool
	turns         chan struct{} // has a token for each call that it may make now
	directPool    *sharedPool
	directRefused atomic.Bool
	id            string
	encoding      encoding // set by Register
	taskNames     []string
	scheduleNames []string
	tasks         map[string]Task
}

// NewWorker connects lazily, as the application's pool would. The direct connection has the settings
// of direct, which may be the same pool.
func NewWorker(like, direct *pgxpool.Pool, schema Schema, cfg WorkerConfig) *Worker {
	tasks := map[string]Task{}
	for _, t := range cfg.Tasks {
		tasks[t.Name] = t
	}
	w := &Worker{
		WorkerConfig: cfg, tasks: tasks, schema: schema, id: rand.Text(),
		pool: joinPool(like, callsPerWorker), turns: make(chan struct{}, callsPerWorker),
		taskNames:     column(cfg.Tasks, func(t Task) string { return t.Name }),
		scheduleNames: column(cfg.Schedules, func(s NewSchedule) string { return s.Name }),
	}
	for range callsPerWorker {
		w.turns <- struct{}{}
	}
	if w.directPool = w.pool; direct != like {
		w.directPool = joinPool(direct, 0)
	}
	return w
}

// Close closes the connections that no other worker shares.
func (w *Worker) Close() {
	if w.pool.leave(); w.directPool != w.pool {
		w.directPool.leave()
	}
}

// Register implements [engine.Store]. A login that is refused at the start is not retried.
func (w *Worker) Register(ctx context.Context) error {
	var now time.Time
	tx := w.begin()
	w.queueHeartbeat(tx, nil)
	w.queueEncoding(tx)
	tx.call("pg_catalog.clock_timestamp()", "declare_tasks", w.taskArgs()).QueryRow(into(&now))
	err := tx.commit(ctx)
	if loginRefused(err) {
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

// Heartbeat implements [engine.Store].
func (w *Worker) Heartbeat(ctx context.Context, activity []engine.Activity) error {
	tx := w.begin()
	w.queueHeartbeat(tx, activity)
	return tx.commit(ctx)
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
