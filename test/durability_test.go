package test

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// Promise 1: nothing committed is lost.

var (
	// plainTask has every default.
	plainTask = pgwork.Task[int]{Name: "plain"}
	// auditTask leaves its outcomes to be read, and retries at once.
	auditTask = pgwork.Task[int]{Name: "audit", Keep: time.Hour, Backoff: noBackoff}

	errBoom = errors.New("boom")
)

func succeeding[T any](task pgwork.Task[T]) pgwork.Handler {
	return task.Handler(func(context.Context, *pgwork.Job[T]) error { return nil })
}

// awaitEmpty waits until no job and no lease is left.
func (f *fixture) awaitEmpty() {
	f.t.Helper()
	f.awaitSQL(`select not exists (select from pgwork.job) and not exists (select from pgwork.lease)`)
}

// payloadsOf empties a channel from [recording].
func payloadsOf[T any](ran <-chan *pgwork.Job[T]) (payloads []T) {
	for len(ran) > 0 {
		payloads = append(payloads, (<-ran).Payload)
	}
	return payloads
}

func TestJobExistsOnlyIfItsTransactionCommits(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, ran := recording(plainTask)

	rolledBack, committed := f.begin(), f.begin()
	f.addIn(rolledBack, plainTask.With(1))
	f.addIn(committed, plainTask.With(2))
	savepoint, err := committed.Begin(f.ctx)
	require.NoError(t, err)
	f.addIn(savepoint, plainTask.With(3))
	require.NoError(t, savepoint.Rollback(f.ctx))
	f.drain(pgwork.WorkOptions{}, handler)
	require.Empty(t, ran, "nothing has committed")

	require.NoError(t, rolledBack.Rollback(f.ctx))
	require.NoError(t, committed.Commit(f.ctx))
	f.drain(pgwork.WorkOptions{}, handler)
	assert.Equal(t, []int{2}, payloadsOf(ran))
	assert.Zero(t, f.jobsInView())
}

func TestEveryJobSucceedsOnceAmongCompetingWorkers(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	var runs [10_000]atomic.Int32
	handler := plainTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		runs[job.Payload].Add(1)
		return nil
	})
	for range 4 {
		f.start(pgwork.WorkOptions{}, handler)
	}
	for jobs := numbered(plainTask, len(runs)); len(jobs) > 0; jobs = jobs[500:] {
		f.addAll(jobs[:500]...)
	}
	f.awaitEmpty()
	for i := range runs {
		require.EqualValues(t, 1, runs[i].Load(), "runs of job %d", i)
	}
	assert.Empty(t, f.logs.String(), "all is well, so the log is quiet")
}

func TestCompleteMakesWritesHappenExactlyOnce(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		commits  bool
		returns  error
		attempts int
	}{
		"commit":               {true, nil, 1},
		"commit, then fail":    {true, errBoom, 1},
		"commit, then snooze":  {true, pgwork.Snooze(0), 1},
		"roll back, claim nil": {false, nil, 2},
		"roll back, then fail": {false, errBoom, 2},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.exec(`create table payment (attempt int)`)
			id := f.add(auditTask.With(0))
			f.drain(pgwork.WorkOptions{}, auditTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
				err := pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error {
					_, err := tx.Exec(ctx, `insert into payment values ($1)`, job.Attempt)
					assert.NoError(t, errors.Join(err, job.Complete(ctx, tx)))
					if job.Attempt == 1 && !c.commits {
						return errBoom
					}
					return nil
				})
				if job.Attempt == 1 {
					return c.returns
				}
				return err
			}))
			info := f.job(id)
			assert.Equal(t, pgwork.StateSucceeded, info.State)
			assert.Equal(t, c.attempts, info.Attempt)
			assert.Len(t, info.Errors, c.attempts-1)
			assert.Equal(t, []int{c.attempts}, queryOne[[]int](f, `select array_agg(attempt) from payment`))
		})
	}
}

func TestCompleteThatRollsBackIsLoggedAsAFailure(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(plainTask.With(0).MaxAttempts(1))
	f.drain(pgwork.WorkOptions{}, plainTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		return pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error { return errors.Join(job.Complete(ctx, tx), errBoom) })
	}))
	assert.Equal(t, pgwork.StateDead, f.job(id).State)
	assert.Contains(t, f.logs.String(), "boom")
}

func TestCompleteDecidesEvenAfterTheHandlerHasReturned(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, auditTask)
	w := f.start(pgwork.WorkOptions{Concurrency: 1}, handler)
	id := f.add(auditTask.With(0))
	run, tx := receive(t, runs), f.begin()
	require.NoError(t, run.Complete(run.ctx, tx))
	run.finish(nil)

	// A later job's outcome shows that the worker has tried to store this one.
	later := f.add(auditTask.With(1))
	receive(t, runs).finish(nil)
	f.awaitState(later, pgwork.StateSucceeded)
	require.Equal(t, pgwork.StateRunning, f.job(id).State)

	require.NoError(t, tx.Rollback(f.ctx))
	again := receive(t, runs)
	assert.Equal(t, []any{id, 2}, []any{again.ID, again.Attempt})
	again.finish(nil)
	w.stop()
}

func TestCompleteRefusesWhatIsNotATransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, plainTask)
	f.start(pgwork.WorkOptions{}, handler)
	id := f.add(plainTask.With(0))
	run := receive(t, runs)

	conn, err := f.pool.Acquire(f.ctx)
	require.NoError(t, err)
	defer conn.Release()
	for _, db := range []pgwork.DB{f.pool, conn, conn.Conn(), pgwork.FromSQL(f.sqlDB()), nil} {
		assert.ErrorIs(t, run.Complete(run.ctx, db), pgwork.ErrInvalid, "%T", db)
	}
	assert.Equal(t, pgwork.StateRunning, f.job(id).State)
}

func TestCompleteOfACanceledJobLosesItsClaim(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, plainTask)
	f.start(pgwork.WorkOptions{}, handler)
	id := f.add(plainTask.With(0))
	run := receive(t, runs)
	require.NoError(t, f.Cancel(f.ctx, f.pool, id))
	assert.ErrorIs(t, run.Complete(f.ctx, f.begin()), pgwork.ErrClaimLost)
	receive(t, run.ctx.Done())
	assert.ErrorIs(t, run.Complete(run.ctx, f.begin()), pgwork.ErrClaimLost, "with the run's own, ended context")
}
