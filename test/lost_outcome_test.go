package test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// Two jobs share a lease. The standby has their claim and lacks the first one's outcome, so the lease
// isn't empty when the worker, which knows no better, stores the second's.
func TestJobWhoseOutcomeAFailoverLostRunsAgain(t *testing.T) {
	t.Parallel()
	primary := pgtest.Cluster(t)
	f, proxy := openFixture(t, primary.URL, pgwork.Options{}).migrated().proxied()
	standby, err := primary.AsyncStandby(f.ctx)
	require.NoError(t, err)
	t.Cleanup(func() { _ = standby.Close() })
	handler, runs := holding(t, plainTask)
	f.addAll(numbered(plainTask, 2)...)
	f.start(pgwork.WorkOptions{Concurrency: 2, Lease: 4 * time.Second}, handler)
	first, second := receive(t, runs), receive(t, runs)
	require.Equal(t, 1, queryOne[int](f, `select count(*) from pgwork.lease`))

	require.NoError(t, standby.CatchUp(f.ctx, primary))
	require.NoError(t, standby.Stop())
	first.finish(nil)
	f.awaitState(first.ID, stateGone)
	// The reply to that outcome must arrive, or the worker would send it again.
	f.add(plainTask.With(2))
	third := receive(t, runs)
	third.finish(nil)
	f.awaitState(third.ID, stateGone)

	require.NoError(t, primary.Stop())
	require.NoError(t, standby.Restart(f.ctx))
	require.NoError(t, standby.Promote(f.ctx))
	second.finish(nil)
	require.NoError(t, proxy.Retarget(standby.URL))
	for again := false; !again; {
		run := receive(t, runs)
		again = run.ID == first.ID
		run.finish(nil)
	}
}
