package test

import (
	"context"
	"math"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// Promise 2: order. Promise 9: no hoarding.

func (f *fixture) dbNow() time.Time {
	f.t.Helper()
	return queryOne[time.Time](f, `select clock_timestamp()`)
}

func TestOrderIsByPriorityThenReadinessThenID(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	a, b := plainTask, auditTask
	f.add(a.With(8).Priority(math.MaxInt32))
	delayed := f.add(a.With(6).Delay(time.Second))
	f.addAll(b.With(2), a.With(3), b.With(4))
	f.add(a.With(5).At(time.Now().Add(-time.Hour))) // an old run time jumps no queue
	f.add(b.With(1).Priority(-1))
	f.add(a.With(0).Priority(math.MinInt32))
	f.awaitState(delayed, pgwork.StateReady)
	f.add(b.With(7))

	var order []int
	note := func(_ context.Context, job *pgwork.Job[int]) error {
		order = append(order, job.Payload)
		return nil
	}
	f.drain(pgwork.WorkOptions{Concurrency: 1}, a.Handler(note), b.Handler(note))
	assert.Equal(t, []int{0, 1, 2, 3, 4, 5, 6, 7, 8}, order)
}

func TestOrderHoldsAcrossTasksInLargeClaims(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const each = 1500
	var jobs []pgwork.Spec
	for i := range 3 * each {
		task, priority := plainTask, 2-i%3
		if i%7 < 2 || i > 4000 {
			task = auditTask
		}
		jobs = append(jobs, task.With(priority*each+i/3).Priority(priority))
	}
	f.addAll(jobs...)
	var order []int
	note := func(_ context.Context, job *pgwork.Job[int]) error {
		order = append(order, job.Payload)
		return nil
	}
	f.drain(pgwork.WorkOptions{Concurrency: 1}, plainTask.Handler(note), auditTask.Handler(note))
	require.Len(t, order, len(jobs))
	for i, rank := range order {
		require.Equal(t, i, rank, "around it ran %v", order[max(i-3, 0):min(i+4, len(order))])
	}
}

func TestBacklogBarelyDelaysAnUrgentOrLateJob(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	late := f.begin()
	f.addIn(late, plainTask.With(-1))
	f.addAll(numbered(plainTask, 5000)...)

	// Time is counted in the backlog's jobs, so that a slow machine slows the clock too.
	const jobTime, jobsInASecond = 5 * time.Millisecond, 200
	var passed atomic.Int64
	started := make(chan int64, 1)
	f.start(pgwork.WorkOptions{Concurrency: 1, PollInterval: time.Hour},
		plainTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
			if job.Payload < 0 {
				started <- passed.Load()
			}
			time.Sleep(jobTime)
			passed.Add(1)
			return nil
		}))
	eventually(t, "the backlog is under way", func() bool { return passed.Load() > 50 })

	require.NoError(t, late.Commit(f.ctx))
	before := passed.Load()
	assert.Less(t, receive(t, started)-before, int64(jobsInASecond), "committed late")
	f.add(plainTask.With(-2).Priority(-1))
	before = passed.Load()
	assert.Less(t, receive(t, started)-before, int64(jobsInASecond), "urgent")
}

func TestWorkerLeavesOtherTasksAlone(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	other := pgwork.Task[int]{Name: "other"}
	f.addAll(other.With(0).Priority(-1), other.With(1).Delay(time.Millisecond), other.With(2).Delay(time.Hour))
	const versions = `select array_agg(xmin || '/' || xmax || ctid order by id) from pgwork.job`
	before := queryOne[[]string](f, versions)

	f.addAll(plainTask.With(0), plainTask.With(1).Delay(time.Microsecond))
	f.drain(pgwork.WorkOptions{}, succeeding(plainTask))
	assert.Equal(t, before, queryOne[[]string](f, versions), "the rows were neither written nor locked")
}

func TestScheduledJobsAndRetriesStartWhenDue(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const wait = 700 * time.Millisecond // outlasts the extra looks after a wake-up
	task := pgwork.Task[int]{Name: "due", Backoff: func(int) time.Duration { return wait }}
	handler, runs := holding(t, task)
	f.start(pgwork.WorkOptions{PollInterval: time.Hour}, handler).listening()

	since := f.dbNow()
	f.add(task.With(0).Delay(wait))
	for _, outcome := range []error{errBoom, pgwork.Snooze(wait), nil} {
		run := receive(t, runs)
		now := f.dbNow()
		assert.GreaterOrEqual(t, run.RunAt.Sub(since), wait)
		assert.False(t, now.Before(run.RunAt), "it started early")
		since = now
		run.finish(outcome)
	}
	at := f.dbNow().Add(wait)
	f.add(task.With(1).At(at))
	assert.True(t, at.Equal(receive(t, runs).RunAt))
	assert.False(t, f.dbNow().Before(at), "it started early")
}

func TestDelayCountsFromTheEnqueueNotTheTransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tx := f.begin()
	before := f.dbNow()
	id := f.addIn(tx, plainTask.With(0).Delay(time.Hour))
	require.NoError(t, tx.Commit(f.ctx))
	info := f.job(id)
	assert.Equal(t, pgwork.StateScheduled, info.State)
	assert.WithinRange(t, info.RunAt, before.Add(time.Hour), f.dbNow().Add(time.Hour))
}

func TestBusyWorkerGivesBackWhatItClaimedAhead(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const quick, slow = 300, 200
	f.addAll(numbered(plainTask, quick+slow)...)
	var started atomic.Int64
	f.start(pgwork.WorkOptions{Concurrency: 2}, plainTask.Handler(func(ctx context.Context, _ *pgwork.Job[int]) error {
		if started.Add(1) > quick {
			<-ctx.Done()
		}
		return ctx.Err()
	}))
	eventually(t, "both slots are taken for good", func() bool { return started.Load() == quick+2 })
	f.awaitSQL(`select count(*) = $1 and count(*) filter (where state = 'running') = 2 from pgwork.jobs`, slow)

	handler, ran := recording(plainTask)
	f.drain(pgwork.WorkOptions{}, handler)
	require.Len(t, ran, slow-2)
	for range slow - 2 {
		require.Equal(t, 1, (<-ran).Attempt)
	}
}

func TestClaimsAreBoundedInBytes(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const jobs = 12
	f.exec(`select pgwork.add_job('big', to_json(repeat('x', 1 << 20))) from generate_series(1, $1)`, jobs)
	handler, runs := holding(t, pgwork.Task[string]{Name: "big"})
	f.start(pgwork.WorkOptions{Concurrency: jobs}, handler)
	for range jobs {
		assert.Len(t, receive(t, runs).Payload, 1<<20)
	}
	assert.LessOrEqual(t, queryOne[int](f, `select max(cardinality(job_ids)) from pgwork.lease`), 9, "MiB in one claim")
}

// A worker sends the claim of the stream that it last served together with its look.
func TestLastServedStreamYieldsToWhatShouldRunFirst(t *testing.T) {
	t.Parallel()
	for name, first := range map[string]pgwork.Spec{
		"a better priority":    taskA.With(1).Priority(-1),
		"a group":              taskA.With(1).Priority(-1).Group("g"),
		"a job that falls due": taskA.With(1).Priority(-1).Delay(time.Millisecond),
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			handler, ran := recording(taskA)
			f.start(pgwork.WorkOptions{Concurrency: 1}, handler)
			f.awaitState(f.add(taskA.With(0)), stateGone)
			tx := f.begin()
			_, err := f.EnqueueMany(f.ctx, tx, []pgwork.Spec{first, taskA.With(2)})
			require.NoError(t, err)
			_, err = tx.Exec(f.ctx, `select pg_sleep(0.002)`) // until the delay is over
			require.NoError(t, err)
			require.NoError(t, tx.Commit(f.ctx))
			assert.Equal(t, []int{0, 1, 2}, []int{receive(t, ran).Payload, receive(t, ran).Payload, receive(t, ran).Payload})
		})
	}
}
