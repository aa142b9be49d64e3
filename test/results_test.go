package test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

func TestJobWithAResultStaysAnHourByDefault(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handle := func(ctx context.Context, job *pgwork.Job[string]) (err error) {
		if job.Payload != "no result" {
			err = job.SetResult(job.Payload)
		}
		if job.Payload == "returns" {
			return err
		}
		return errors.Join(err, pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error { return job.Complete(ctx, tx) }))
	}
	task, kept := pgwork.Task[string]{Name: "default"}, pgwork.Task[string]{Name: "kept", Keep: time.Minute}
	stays := map[int64]time.Duration{
		f.add(task.With("returns")): time.Hour, f.add(task.With("completes")): time.Hour, f.add(kept.With("returns")): time.Minute,
	}
	without := f.add(task.With("no result"))
	f.drain(pgwork.WorkOptions{}, task.Handler(handle), kept.Handler(handle))

	for id, want := range stays {
		info, err := f.Wait(f.ctx, id)
		require.NoError(t, err)
		assert.Equal(t, info.RawPayload, info.Result)
		assert.Equal(t, want, queryOne[time.Duration](f, `select due_at - finished_at from pgwork.job where id = $1`, id))
	}
	f.awaitState(without, stateGone)
}

func TestResultOfACompletedJobOutlivesItsWorker(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	cutOff, proxy := f.proxied()
	task := pgwork.Task[int]{Name: "default"}
	handler, runs := holding(t, task)
	id := f.add(task.With(0))
	cutOff.start(pgwork.WorkOptions{Lease: time.Second}, handler).awaited = true
	run := receive(t, runs)
	require.NoError(t, run.SetResult(7))
	require.NoError(t, pgx.BeginFunc(f.ctx, f.pool, func(tx pgx.Tx) error { return run.Complete(f.ctx, tx) }))
	proxy.Cut()

	f.start(pgwork.WorkOptions{Lease: time.Second}, handler)
	f.awaitSQL(`select not exists (select from pgwork.lease)`)
	assert.Equal(t, "7", string(f.job(id).Result))
}

func TestWaitOutlastsALinkThatIsTooSlowForOnePoll(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(plainTask.With(0))
	f.drain(pgwork.WorkOptions{}, plainTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		return job.SetResult(strings.Repeat("x", 600_000))
	}))
	far, proxy := f.proxied()
	proxy.Limit(800_000) // six seconds for the result
	ctx, cancel := context.WithTimeout(f.ctx, 2*patience)
	defer cancel()
	info, err := far.Wait(ctx, id)
	require.NoError(t, err)
	assert.Len(t, info.Result, 600_002)
}
