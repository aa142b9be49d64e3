package test

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// Promise 8: the application comes first.

func TestBadInputLeavesTheTransactionUsable(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	named := func(name string) pgwork.Spec { return pgwork.Task[int]{Name: name}.With(0) }
	raw := pgwork.Task[json.RawMessage]{Name: "raw"}
	good := plainTask.With(0)
	tx := f.begin()
	for _, c := range []struct {
		cause string
		job   pgwork.Spec
	}{
		{"task name is empty", pgwork.Spec{}},
		{"513 bytes", named(strings.Repeat("n", 513))},
		{"NUL", named("a\x00b")},
		{"UTF-8", named("a\xffb")},
		{"marshalled", pgwork.Task[float64]{Name: "nan"}.With(math.NaN())},
		{"marshalled", raw.With(json.RawMessage(`{"a":`))},
		{"UTF-8", raw.With(json.RawMessage("\"\xff\""))},
		{"priority", good.Priority(math.MaxInt32 + 1)},
		{"MaxAttempts", good.MaxAttempts(0)},
		{"MaxAttempts", good.MaxAttempts(math.MaxInt32 + 1)},
		{"run time", good.At(time.Date(10000, 1, 1, 0, 0, 0, 0, time.UTC))},
		{"metadata key", good.Meta("", "v")},
		{"metadata value", good.Meta("k", "\x00")},
		{"lane", good.Lane("")},
		{"group", good.Group("\xff")},
		{"key", good.Unique("")},
		{"parent", good.After(0)},
	} {
		_, err := f.Enqueue(f.ctx, tx, c.job)
		assert.ErrorIs(t, err, pgwork.ErrInvalid, c.cause)
		assert.ErrorContains(t, err, c.cause)
		_, err = f.EnqueueMany(f.ctx, tx, []pgwork.Spec{good, c.job})
		assert.ErrorIs(t, err, pgwork.ErrInvalid, c.cause)
		assert.ErrorContains(t, err, "index 1")
	}
	for _, extreme := range []pgwork.Spec{
		good.At(time.Unix(math.MinInt32*1000, 0)), good.At(time.Date(9998, 12, 31, 0, 0, 0, 0, time.UTC)),
		good.Delay(math.MaxInt64), good.Delay(math.MinInt64), good.Delay(1), good.MaxAttempts(math.MaxInt32),
	} {
		f.job(f.add(extreme))
	}
	f.addIn(tx, good)
	require.NoError(t, tx.Commit(f.ctx))
	assert.Equal(t, 7, f.jobsInView())
}

func TestEnqueueWaitsOnlyForItsOwnKey(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	parent := f.add(plainTask.With(0))
	alike := plainTask.With(1).Lane("l").Group("g").After(parent)
	first := f.begin()
	f.addIn(first, alike.Unique("a"))
	require.NoError(t, f.Cancel(f.ctx, first, parent))

	impatient := openFixture(t, f.url, pgwork.Options{}, withSetting("lock_timeout", "1ms"))
	impatient.addAll(plainTask.With(2), alike, alike.Unique("b"), auditTask.With(3).Unique("a"))
	_, err := impatient.Enqueue(f.ctx, impatient.pool, alike.Unique("a"))
	assert.Equal(t, "55P03", sqlStateOf(err))
}

func sqlStateOf(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}

func TestWorkerNeverWaitsForAnApplicationsTransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, plainTask)
	running := f.add(plainTask.With(0))
	w := f.start(pgwork.WorkOptions{Concurrency: 1}, handler)
	run := receive(t, runs)

	// The application holds a running job, the first ready job, a scheduled job and a key.
	tx := f.begin()
	locked := append(f.addAll(plainTask.With(1), plainTask.With(2).Delay(time.Millisecond)), running)
	for _, id := range locked {
		require.NoError(t, f.Cancel(f.ctx, tx, id))
	}
	f.addIn(tx, auditTask.With(0).Unique("k"))
	run.finish(nil)
	f.add(plainTask.With(3))
	run = receive(t, runs)
	run.Then(auditTask.With(1).Unique("k"))
	run.finish(nil)

	free := f.add(plainTask.With(4))
	receive(t, runs).finish(nil)
	f.awaitState(free, stateGone)

	require.NoError(t, tx.Rollback(f.ctx))
	for range 2 {
		receive(t, runs).finish(nil)
	}
	w.stop()
	assert.Equal(t, []string{"audit"}, queryOne[[]string](f, `select array_agg(task) from pgwork.jobs`))
	assert.Empty(t, f.logs.String())
}

func TestWorkUntilIdleDoesNotWaitForALockedJob(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := f.addAll(numbered(plainTask, 2)...)
	require.NoError(t, f.Cancel(f.ctx, f.begin(), ids[0]))
	ctx, cancel := context.WithTimeout(f.ctx, patience/3)
	defer cancel()
	handler, ran := recording(plainTask)
	require.NoError(t, f.WorkUntilIdle(ctx, nil, handler))
	assert.NoError(t, ctx.Err(), "it waited for the transaction")
	assert.Equal(t, []int{1}, payloadsOf(ran))
}

func TestWorkerUsesThreeConnectionsOfItsOwnAndHoldsNoTransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	own := openFixture(t, f.url, pgwork.Options{}, withSetting("application_name", "under test"))
	handler, runs := holding(t, auditTask)
	own.start(pgwork.WorkOptions{Concurrency: 50}, handler, succeeding(plainTask)).listening()
	f.add(auditTask.With(0))
	receive(t, runs)

	const sessions = ` from pg_stat_activity where datname = current_database() and application_name = 'under test'`
	f.addAll(numbered(plainTask, 3000)...)
	eventually(t, "the quick jobs are done", func() bool {
		require.Contains(t, []int{2, 3}, queryOne[int](f, `select count(*)`+sessions))
		return f.jobsInView() == 1
	})
	f.awaitSQL(`select bool_and(state = 'idle')` + sessions)
	assert.Zero(t, own.pool.Stat().AcquireCount())
}

func oneConnection(c *pgxpool.Config) { c.MaxConns = 1 }

func TestHandlersCanEnqueueOnAPoolOfOne(t *testing.T) {
	t.Parallel()
	f := openFixture(t, newFixture(t).url, pgwork.Options{}, oneConnection)
	f.addAll(numbered(plainTask, 100)...)
	followUp, ran := recording(auditTask)
	f.drain(pgwork.WorkOptions{Concurrency: 20}, followUp, plainTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		_, err := f.Enqueue(ctx, f.pool, auditTask.With(job.Payload))
		return err
	}))
	assert.Len(t, ran, 100)
}

func TestExhaustedPoolCostsNoLease(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tight := openFixture(t, f.url, pgwork.Options{}, oneConnection)
	handler, runs := holding(t, plainTask)
	tight.start(steadyLease, handler)
	f.add(plainTask.With(0))
	run := receive(t, runs)
	f.start(steadyLease, handler)
	tight.awaitClock(3 * steadyLease.Lease) // on its only connection
	assert.NoError(t, context.Cause(run.ctx))
	assert.Empty(t, runs)
}

func TestStricterDefaultIsolationDoesNotReachWorkers(t *testing.T) {
	t.Parallel()
	for _, level := range []string{"serializable", "repeatable read"} {
		t.Run(level, func(t *testing.T) {
			t.Parallel()
			f := openFixture(t, pgtest.Database(t), pgwork.Options{}, withSetting("default_transaction_isolation", level)).migrated()
			stale := f.begin()
			id := f.add(auditTask.With(0))
			f.addIn(stale, auditTask.With(1)) // takes the snapshot
			for range 3 {
				f.start(pgwork.WorkOptions{}, succeeding(plainTask), succeeding(auditTask))
			}
			for range 20 {
				f.addAll(numbered(plainTask, 100)...)
			}
			f.awaitState(id, pgwork.StateSucceeded)
			f.awaitSQL(`select count(*) = 1 from pgwork.jobs`)
			assert.Empty(t, f.logs.String())
			assert.Equal(t, "40001", sqlStateOf(f.Cancel(f.ctx, stale, id)), "a caller's error keeps its SQLSTATE")
		})
	}
}

func TestUpkeepOnAnEmptyQueueOrBesideAnOpenEnqueueHarmsNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	open := f.begin()
	f.addIn(open, plainTask.With(0))
	f.addIn(open, plainTask.With(1).Lane("l").Unique("k").Delay(time.Millisecond))
	handler, ran := recording(plainTask)
	var workers sync.WaitGroup
	for range 8 {
		workers.Go(func() { assert.NoError(t, f.WorkUntilIdle(f.ctx, nil, handler)) })
	}
	workers.Wait()
	f.exec(`vacuum analyze pgwork.job`)
	require.NoError(t, open.Commit(f.ctx))
	f.add(plainTask.With(2))
	f.drain(pgwork.WorkOptions{}, handler)
	assert.ElementsMatch(t, []int{0, 1, 2}, payloadsOf(ran))
	assert.Empty(t, f.logs.String())
}
