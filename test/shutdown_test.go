package test

import (
	"context"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// Promise 6: shutdown.

func (w *testWorker) beginStop() {
	w.t.Helper()
	w.cancel()
	w.awaitStatus("stopping", func(s pgwork.Status) bool { return s.Stopping })
}

func TestShutdownLetsHandlersFinishAndClaimsNoMore(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, auditTask)
	ids := f.addAll(numbered(auditTask, 2)...)
	w := f.start(pgwork.WorkOptions{ShutdownGrace: time.Hour}, handler)
	held := map[int64]*heldRun[int]{}
	for range ids {
		run := receive(t, runs)
		held[run.ID] = run
	}
	w.beginStop()
	later := f.add(auditTask.With(2))
	f.awaitClock(100 * time.Millisecond)
	assert.NoError(t, held[ids[0]].ctx.Err())
	held[ids[0]].finish(nil)
	held[ids[1]].finish(pgwork.Permanent(errBoom))
	require.NoError(t, w.wait())

	assert.Equal(t, pgwork.StateSucceeded, f.job(ids[0]).State)
	assert.Equal(t, pgwork.StateDead, f.job(ids[1]).State)
	assert.Equal(t, pgwork.StateReady, f.job(later).State)
	assert.Zero(t, queryOne[int](f, `select (select count(*) from pgwork.lease) + (select count(*) from pgwork.worker)`))
}

func TestShutdownGivesBackWhatHasNotStarted(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const jobs = 5000
	f.addAll(numbered(plainTask, jobs)...)
	ctx, stop := context.WithCancel(f.ctx)
	defer stop()
	var ran atomic.Int32
	require.NoError(t, f.Work(ctx, nil, plainTask.Handler(func(context.Context, *pgwork.Job[int]) error {
		if ran.Add(1) >= 1000 {
			stop()
			time.Sleep(10 * time.Millisecond)
		}
		return nil
	})))
	left := jobs - int(ran.Load())
	assert.Positive(t, left)
	assert.Equal(t, left, f.jobsInView())
	assert.Equal(t, left, queryOne[int](f, `select count(*) from pgwork.jobs where state = 'ready' and attempt = 0`))
}

func TestLeaseIsRenewedThroughTheShutdownGrace(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, plainTask)
	w := f.start(pgwork.WorkOptions{Lease: steadyLease.Lease, ShutdownGrace: time.Hour}, handler)
	f.add(plainTask.With(0))
	run := receive(t, runs)
	w.beginStop()
	f.awaitClock(steadyLease.Lease + time.Second)
	assert.NoError(t, context.Cause(run.ctx))
	run.finish(nil)
	assert.NoError(t, w.wait())
}

func TestJobCutShortByShutdownRunsAgainAtOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, plainTask)
	opts := pgwork.WorkOptions{PollInterval: time.Hour, Lease: time.Hour}
	w := f.start(opts, handler)
	f.add(plainTask.With(0).MaxAttempts(1))
	run := receive(t, runs)
	f.start(opts, handler).listening()
	f.awaitClock(time.Second) // past the looks that follow its start

	w.cancel()
	receive(t, run.ctx.Done())
	run.finish(run.ctx.Err())
	require.NoError(t, w.wait())
	again := receive(t, runs)
	assert.Equal(t, []any{run.ID, 1, ""}, []any{again.ID, again.Attempt, again.LastError})
}

func TestHandlerThatIgnoresShutdownIsNamed(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, plainTask)
	w := f.start(pgwork.WorkOptions{ShutdownGrace: time.Second}, handler)
	id := f.add(plainTask.With(0))
	receive(t, runs)
	w.cancel()
	assert.ErrorContains(t, w.wait(), fmt.Sprintf(`job %d ("plain")`, id))
	assert.Equal(t, pgwork.StateRunning, f.job(id).State, "it isn't given back while it still runs")
}

func TestShutdownInAnOutageSaysWhatItCouldNotStore(t *testing.T) {
	t.Parallel()
	far, proxy := newFixture(t).proxied()
	handler, runs := holding(t, plainTask)
	w := far.start(pgwork.WorkOptions{}, handler)
	far.add(plainTask.With(0))
	run := receive(t, runs)
	proxy.Blackhole()
	run.finish(nil)
	w.cancel()
	assert.ErrorContains(t, w.wait(), "outcomes of 1 job")
}
