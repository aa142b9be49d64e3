package pgworktest

import (
	"context"
	"crypto/rand"
	"errors"
	"sync"
	"testing"
	"time"

	"github.com/pgwork/pgwork"
)

// Outcome is what came of one attempt.
type Outcome struct {
	// JobInfo is the job afterwards.
	pgwork.JobInfo
	// Err is what the handler returned, through any middleware. A panic arrives as an error.
	Err error
}

// Run enqueues a job and gives it one attempt with [Queue.RunJob].
func (q *Queue) Run(t testing.TB, handler pgwork.Handler, job pgwork.Spec) Outcome {
	t.Helper()
	receipt, err := q.Enqueue(t.Context(), q.Pool(), job)
	check(t, "enqueuing", err)
	return q.RunJob(t, handler, receipt.ID)
}

// RunJob gives a committed job one attempt in a real worker, at once even if it is scheduled for
// later, and runs no other job. Middleware, timeouts, steps, Then and Complete work as they do in
// production. It ends the test if the job can't start, as when its lane or a parent blocks it.
// No other worker should be running on the queue.
func (q *Queue) RunJob(t testing.TB, handler pgwork.Handler, id int64) Outcome {
	t.Helper()
	q.MakeDue(t, id)

	// The worker can claim only this job. Once it has, it is told to stop, and the handler starts
	// when nothing more can be claimed.
	restore := q.hideOthers(t, id)
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	stopping := make(chan struct{})
	markStopping := sync.OnceFunc(func() { close(stopping) })
	var outcome Outcome
	ctx = context.WithValue(ctx, observerKey{}, observer(func(job *pgwork.JobInfo, run func() error) error {
		stop()
		<-stopping
		if job.ID != id {
			return pgwork.Snooze(0) // enqueued since the others were hidden
		}
		_ = restore() // reported below
		outcome.JobInfo = *job
		outcome.Err = errors.New("the handler never returned")
		outcome.Err = run()
		return outcome.Err
	}))
	opts := &pgwork.WorkOptions{Concurrency: 1, ShutdownGrace: 24 * time.Hour, OnStatus: func(s pgwork.Status) {
		if s.Stopping {
			markStopping()
		}
	}}
	check(t, "working", errors.Join(q.WorkUntilIdle(ctx, opts, handler), restore()))

	after, err := q.Get(t.Context(), id)
	if outcome.ID == id && errors.Is(err, pgwork.ErrNotFound) {
		outcome.State = pgwork.StateSucceeded
		return outcome
	}
	check(t, "reading the job", err)
	if outcome.ID != id {
		t.Fatalf("pgworktest: job %d did not start: it is %s; the handler must be for task %q, and no pause or limit may hold it",
			id, after.State, after.Task)
	}
	outcome.JobInfo = *after
	return outcome
}

// hideOthers moves every other unfinished job to a task that has no handler, until
// restore is first called.
func (q *Queue) hideOthers(t testing.TB, id int64) (restore func() error) {
	t.Helper()
	prefix := rand.Text()
	_, err := q.Pool().Exec(t.Context(), q.sql(`
		update pgwork.job set task = $2 || task
		where id <> $1 and finished_at is null`), id, prefix)
	check(t, "setting the other jobs aside", err)
	return sync.OnceValue(func() error {
		_, err := q.Pool().Exec(t.Context(), q.sql(`
			with restored as (update pgwork.job set task = substr(task, length($1) + 1) where starts_with(task, $1) returning *)
			insert into pgwork.turn (task, priority, group_name, due_at, from_due_at, from_id) -- the worker may have dropped theirs
			select task, priority, group_name, min(due_at), min(due_at), min(id) from restored
			where state = 'ready' and group_name <> '' group by 1, 2, 3`), prefix)
		return err
	})
}

// Drain runs jobs, those that they enqueue too, until none can start now. They run one at a time,
// so that their order is the queue's.
func (q *Queue) Drain(t testing.TB, handlers ...pgwork.Handler) {
	t.Helper()
	check(t, "working", q.WorkUntilIdle(t.Context(), &pgwork.WorkOptions{Concurrency: 1}, handlers...))
}

// An observer travels in the context of RunJob's worker, and wraps its runs.
type observer func(job *pgwork.JobInfo, run func() error) error

type observerKey struct{}

func observeRun(ctx context.Context, jobs []*pgwork.JobInfo, next func(context.Context) error) error {
	if observe, ok := ctx.Value(observerKey{}).(observer); ok {
		return observe(jobs[0], func() error { return next(ctx) })
	}
	return next(ctx)
}
