package test

import (
	"fmt"
	"runtime"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
)

var isolationLevels = []string{"read committed", "repeatable read", "serializable"}

// beginAt opens a transaction that has taken its snapshot.
func (f *fixture) beginAt(level string) pgx.Tx {
	f.t.Helper()
	tx := f.begin()
	_, err := tx.Exec(f.ctx, "set transaction isolation level "+level+"; select 1")
	require.NoError(f.t, err)
	return tx
}

func TestAfterAddsUp(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	a, b, c := f.add(taskA.With(2).Priority(2)), f.add(taskA.With(1).Priority(1)), f.add(taskA.With(0))
	ids := []int64{a}
	base := taskA.With(3).Priority(-1).After(ids...)
	ids[0] = c
	_ = base.After(1 << 40) // a copy's parents are its own
	child := f.add(base.After(b).After().AfterFinished(c).AfterFinished(b))
	assert.Equal(t, 3, f.job(child).Parents)
	require.Equal(t, []int{0, 1, 2, 3}, f.payloadsRun(oneAtATime))

	canceled := f.add(taskA.With(0))
	require.NoError(t, f.Cancel(f.ctx, f.pool, canceled))
	f.addAll(taskA.With(1).After(canceled).AfterFinished(canceled), taskA.With(2).AfterFinished(canceled).After(canceled))
	require.Empty(t, f.payloadsRun(oneAtATime), "a parent of both kinds must succeed")
}

// It counts the process's allocations, so it runs alone.
func TestAfterCostsTheSameForEachCall(t *testing.T) {
	const calls = 20_000
	var before, after runtime.MemStats
	job := taskA.With(0)
	runtime.ReadMemStats(&before)
	for id := range int64(calls) {
		job = job.After(id + 1)
	}
	runtime.ReadMemStats(&after)
	require.Less(t, (after.TotalAlloc-before.TotalAlloc)/calls, uint64(2000))

	f := newFixture(t)
	f.addAll(numbered(taskB, calls)...)
	require.Equal(t, calls, f.job(f.add(job)).Parents)
}

func TestAfterRefusesAParentThatIsUncommittedOrWasNeverEnqueued(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	known := f.addAll(numbered(taskB, 3000)...)
	f.exec(`select pgwork.delete_jobs($1)`, known[1000:])
	open := f.begin()
	uncommitted := f.addIn(open, taskA.With(1))
	for _, bad := range []int64{uncommitted, 1 << 40} {
		_, err := f.Enqueue(f.ctx, f.pool, taskA.With(0).After(bad))
		require.ErrorIs(t, err, pgwork.ErrInvalid)
		for _, level := range isolationLevels {
			tx := f.beginAt(level)
			_, err := f.EnqueueMany(f.ctx, tx, []pgwork.Spec{
				taskA.With(0).Debounce("k"), taskA.With(0).After(known[0]), taskA.With(0).After(known...).AfterFinished(bad),
			})
			require.ErrorIs(t, err, pgwork.ErrInvalid, level)
			require.ErrorContains(t, err, fmt.Sprint("parent ", bad))
			require.NoError(t, tx.Commit(f.ctx))
		}
	}
	require.NoError(t, open.Commit(f.ctx))
	f.add(taskA.With(2).After(uncommitted).Priority(-1))
	require.Equal(t, 1002, f.jobsInView())
}

func TestAfterTakesAnyParentThatWasCommitted(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	gone := f.addAll(numbered(taskB, 200)...)
	f.exec(`select pgwork.delete_jobs($1)`, gone)
	for _, level := range isolationLevels {
		beingCanceled := f.add(taskB.With(0))
		require.NoError(t, f.Cancel(f.ctx, f.begin(), beingCanceled))
		tx := f.beginAt(level)
		newer, own := f.add(taskB.With(0)), f.addIn(tx, taskB.With(0))
		child := f.addIn(tx, taskA.With(0).After(gone[0], beingCanceled, newer, own))
		require.NoError(t, tx.Commit(f.ctx))
		require.Equal(t, 4, f.job(child).Parents, level)
	}

	var producers errgroup.Group // they all look for the same parents, which are gone
	for range 4 {
		producers.Go(func() (err error) {
			for i := 0; i < 20 && err == nil; i++ {
				_, err = f.Enqueue(f.ctx, f.pool, taskA.With(0).After(gone...))
			}
			return err
		})
	}
	require.NoError(t, producers.Wait())
}

func TestThenWithABadParentLosesNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	open := f.begin()
	parent := f.addIn(open, taskA.With(2))
	first := f.add(taskA.With(0))
	run := f.nextRun(runs, 0)
	run.Then(taskA.With(3).After(parent))
	tx := f.begin()
	require.ErrorContains(t, run.Complete(f.ctx, tx), "has yet to commit")
	require.NoError(t, tx.Rollback(f.ctx))
	run.finish(nil)

	second := f.add(taskA.With(1))
	run = f.nextRun(runs, 1)
	run.Then(taskA.With(-1).After(1 << 40))
	run.finish(nil)
	require.Contains(t, f.awaitState(second, pgwork.StateDead).LastError, "was never enqueued")
	require.Equal(t, pgwork.StateRunning, f.job(first).State)

	require.NoError(t, open.Commit(f.ctx))
	run = f.nextRun(runs, 2)
	f.awaitState(first, stateGone)
	f.requireBlocked(queryOne[int64](f, `select id from pgwork.jobs where payload::text = '3'`))
	run.finish(nil)
	f.nextRun(runs, 3)
}
