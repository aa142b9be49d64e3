// Package dashboardtest is the fixture that the dashboard's HTTP tests and its browser tests share.
package dashboardtest

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/dashboard"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/pgworktest"
)

// Mail is a task whose jobs are dead after one failure.
var Mail = pgwork.Task[string]{Name: "mail", MaxAttempts: 1}

// Fixture is a queue in a database of its own, and its dashboard.
type Fixture struct {
	*pgworktest.Queue
	Handler http.Handler

	t *testing.T
}

// New returns a fixture that logs nothing. With no Authorize in opts, it lets everyone in.
func New(t *testing.T, opts dashboard.Options) *Fixture {
	opts.Logger = slog.New(slog.DiscardHandler)
	if opts.Authorize == nil {
		opts.Authorize = dashboard.AllowEveryone
	}
	q := pgworktest.Open(t, pgtest.Database(t), &pgwork.Options{Logger: opts.Logger})
	handler, err := dashboard.New(q.Queue, opts)
	require.NoError(t, err)
	return &Fixture{q, handler, t}
}

// Add enqueues jobs and returns their ids.
func (f *Fixture) Add(specs ...pgwork.Spec) (ids []int64) {
	f.t.Helper()
	receipts, err := f.EnqueueMany(f.t.Context(), f.Pool(), specs)
	require.NoError(f.t, err)
	for _, r := range receipts {
		ids = append(ids, r.ID)
	}
	return ids
}

// AddDead leaves a dead job of [Mail] for each error.
func (f *Fixture) AddDead(errs ...string) (ids []int64) {
	for _, text := range errs {
		ids = append(ids, f.Add(Mail.With(text))...)
	}
	f.Drain(f.t, Mail.Handler(func(_ context.Context, j *pgwork.Job[string]) error { return errors.New(j.Payload) }))
	return ids
}

// States returns the state of each job, or "gone".
func (f *Fixture) States(ids ...int64) string {
	var states []string
	for _, id := range ids {
		info, err := f.Get(f.t.Context(), id)
		if errors.Is(err, pgwork.ErrNotFound) {
			states = append(states, "gone")
			continue
		}
		require.NoError(f.t, err)
		states = append(states, string(info.State))
	}
	return strings.Join(states, " ")
}

// KeepRunning runs a job of the task until the test ends, in a worker that declares a schedule.
func (f *Fixture) KeepRunning(task pgwork.Task[string], spec pgwork.Spec, schedule string) int64 {
	id := f.Add(spec)[0]
	started, done := make(chan struct{}, 1), make(chan error, 1)
	opts := &pgwork.WorkOptions{Concurrency: 1, Schedules: []pgwork.Schedule{{Name: schedule, Cron: "0 0 1 1 *", Spec: spec}}}
	go func() {
		done <- f.Work(f.t.Context(), opts, task.Handler(func(context.Context, *pgwork.Job[string]) error {
			select {
			case started <- struct{}{}:
			default:
			}
			<-f.t.Context().Done()
			return nil
		}))
	}()
	f.t.Cleanup(func() { require.NoError(f.t, <-done) })
	<-started
	return id
}
