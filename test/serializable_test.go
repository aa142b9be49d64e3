package test

import (
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

func TestSerializableHandlersThatShareNothingAllCommit(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, taskA)
	f.start(pgwork.WorkOptions{Concurrency: 8}, handler)
	f.addAll(numbered(taskA, 40)...)
	for range 5 {
		open := map[*heldRun[int]]pgx.Tx{} // all eight overlap
		for range 8 {
			open[receive(t, runs)] = f.beginAt("serializable")
		}
		for run, tx := range open {
			run.Then(taskB.With(0), taskB.With(0).Lane("l"), taskB.With(0).Group("g"), taskB.With(0).After(f.addIn(tx, taskB.With(0))))
			require.NoError(t, run.Complete(f.ctx, tx))
		}
		for run, tx := range open {
			require.NoError(t, tx.Commit(f.ctx))
			run.finish(nil)
		}
	}
	f.awaitSQL(`select count(*) = 200 and bool_and(task = 'b') from pgwork.jobs`)
}

func TestCompleteFindsAJobThatHasMoved(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	f.add(taskA.With(0).Unique("k"))
	run := f.nextRun(runs, 0)
	f.exec(`select pgwork.remove_job('k')`)
	tx := f.beginAt("serializable")
	require.NoError(t, run.Complete(f.ctx, tx))
	require.NoError(t, tx.Commit(f.ctx))
	run.finish(errAttempt)
	f.awaitState(run.ID, stateGone)
}
