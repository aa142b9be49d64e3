package test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"runtime"
	"strconv"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// newMeteredFixture returns a queue whose statements are measured, and whose statistics stay as they are.
func newMeteredFixture(t *testing.T) *fixture {
	t.Helper()
	return meteredFixture(t, newMeteredServer(t))
}

func newMeteredServer(t *testing.T) *pgtest.Server {
	t.Helper()
	return pgtest.Cluster(t, "shared_preload_libraries=pg_stat_statements", "autovacuum=off")
}

// meteredFixture returns a queue in a new database. One at a time can be measured on a server.
func meteredFixture(t *testing.T, server *pgtest.Server) *fixture {
	t.Helper()
	dbURL, _, err := server.CreateDatabase(t.Context())
	require.NoError(t, err)
	f := openFixture(t, dbURL, pgwork.Options{}).migrated()
	f.exec(`create extension pg_stat_statements`)
	return f
}

// A meterReading is what one of the schema's functions cost.
type meterReading struct{ Calls, Buffers int }

// meter returns what the calls from Go cost while fn ran, by function.
func (f *fixture) meter(fn func()) map[string]meterReading {
	f.t.Helper()
	f.exec(`select pg_stat_statements_reset()`)
	fn()
	return queryOne[map[string]meterReading](f, `select json_object_agg(name, s) from (
		select substring(query from '"pgwork"\.(?!from_any_client)(\w+)') as name, sum(calls) as calls, sum(shared_blks_hit + shared_blks_read) as buffers
		from pg_stat_statements group by 1) s where name is not null`)
}

func TestBacklogThatCannotRunCostsAClaimNothing(t *testing.T) {
	t.Parallel()
	f := newMeteredFixture(t)
	f.exec(`vacuum analyze`)
	runs := f.holdRuns(auditTask)
	plainRuns := f.holdRuns(plainTask)
	passJobs := func() {
		for i := range 8 {
			id := f.add(auditTask.With(i).Delay(time.Millisecond))
			f.nextRun(runs, i).finish(errBoom)
			f.nextRun(runs, i).finish(nil)
			f.awaitState(id, pgwork.StateSucceeded)
			ids := f.addAll(plainTask.With(i), plainTask.With(i).Priority(1))
			f.nextRun(plainRuns, i).finish(nil)
			f.nextRun(plainRuns, i).finish(nil)
			f.awaitState(ids[1], stateGone)
			require.NoError(t, f.Cancel(f.ctx, f.pool, f.add(plainTask.With(i).Delay(time.Hour).Unique("k"))))
		}
		f.awaitSQL(`select exists (select from pg_stat_statements where query like '%"pgwork".rescue%')`)
	}
	passJobs() // every plan is now cached, for empty tables

	// A scan of the smallest index of these reads over 400 buffers.
	f.exec(`insert into pgwork.job (id, due_at, run_at, created_at, state, priority, size, task, payload)
		select nextval('pgwork.job_id'), due_at, due_at, now(), state::pgwork.job_state, -1, 1, task, '0'
		from generate_series(1, 25000), unnest('{plain,audit}'::text[]) t (own), lateral (values
			('scheduled', own, now() + interval '1 day'), ('blocked', own, now()), ('dead', own, 'infinity'),
			('ready', 'other', now()), ('ready', 'zother', now())) k (state, task, due_at)`)
	for _, statistics := range []string{"stale", "fresh"} {
		cost := f.meter(passJobs)
		for _, function := range []string{"enqueue", "look_for_work", "promote", "claim_jobs", "settle_jobs", "rescue", "cancel_job", "get_jobs"} {
			require.Contains(t, cost, function)
		}
		for function, c := range cost {
			assert.Less(t, c.Buffers/c.Calls, 250, "buffers for each %s, with %s statistics", function, statistics)
		}
		f.exec(`analyze pgwork.job`)
	}
}

func TestOldSnapshotDoesNotMakeClaimsDearer(t *testing.T) {
	t.Parallel()
	f := newMeteredFixture(t)
	f.exec(`vacuum analyze`)
	f.openSnapshot()
	var ran atomic.Int64
	f.start(neverPolling, plainTask.Handler(func(context.Context, *pgwork.Job[int]) error {
		ran.Add(1)
		return nil
	})).listening()
	pass := func(jobs int) {
		want := ran.Load() + int64(jobs)
		f.addAll(numbered(plainTask, jobs)...)
		eventually(t, "they have run", func() bool { return ran.Load() >= want })
	}
	trickle := func() {
		for range 20 {
			pass(10)
		}
	}
	trickle()
	before := f.meter(trickle)
	for range 12 {
		pass(5000)
	}
	f.awaitEmpty()
	after := f.meter(trickle)
	for _, function := range []string{"claim_jobs", "settle_jobs"} {
		assert.Less(t, after[function].Buffers/after[function].Calls, before[function].Buffers/before[function].Calls+200, function)
	}
}

func TestClaimsAreHeapOnlyUpdates(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const jobs = 2000
	f.addAll(numbered(plainTask, jobs)...)
	f.drain(pgwork.WorkOptions{}, succeeding(plainTask))
	const counted = ` from pg_stat_user_tables where relid = 'pgwork.job'::regclass`
	f.awaitSQL(`select n_tup_del = $1`+counted, jobs)
	// Giving a job back is an update too, which may not find room.
	assert.GreaterOrEqual(t, queryOne[int](f, `select n_tup_hot_upd`+counted), jobs*95/100)
}

func TestStuckClaimDoesNotStopOtherWorkers(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(numbered(plainTask, 5000)...)
	_, err := f.begin().Exec(f.ctx, `set search_path = pgwork; select await_other_claims('plain')`)
	require.NoError(t, err)
	f.start(pgwork.WorkOptions{}, succeeding(plainTask))
	f.awaitEmpty()
}

func TestJobsThatChangeDuringAClaimAreNotMissed(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(numbered(plainTask, 1000)...)
	handler, ran := recording(plainTask)
	f.start(neverPolling, handler)
	for deadline := time.Now().Add(patience); len(ran) < 900 && time.Now().Before(deadline); {
		f.exec(`update pgwork.job set max_attempts = 5 where id = any (array(
			select id from pgwork.job where lease is null order by id limit 20 for update skip locked))`)
	}
	f.awaitEmpty()
	assert.Len(t, ran, 1000)
}

// churningChild has a process to itself, so that the heap and the goroutines are all its own.
var churningChild = registerChild("churning", func(ctx context.Context, q *pgwork.Queue, _ []string) error {
	slog.SetLogLoggerLevel(slog.LevelError + 1)
	handler := auditTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		if job.Attempt > 1 {
			panic(errBoom)
		}
		return []error{nil, errBoom, pgwork.Permanent(errBoom), pgwork.Snooze(time.Hour)}[job.Payload%4]
	})
	jobs := numbered(plainTask, 280)
	for i := range 20 {
		jobs = append(jobs, auditTask.With(i).MaxAttempts(2))
	}
	churn := func(starts int) (heap uint64, err error) {
		for range starts {
			if _, err := q.EnqueueMany(ctx, q.Pool(), jobs); err != nil {
				return 0, err
			}
			if err := q.WorkUntilIdle(ctx, nil, handler, succeeding(plainTask)); err != nil {
				return 0, err
			}
			fmt.Println("stopped")
		}
		runtime.GC()
		runtime.GC() // empties sync.Pools
		var stats runtime.MemStats
		runtime.ReadMemStats(&stats)
		return stats.HeapAlloc, nil
	}
	if err := q.Pool().Ping(ctx); err != nil {
		return err
	}
	goroutines := goleak.IgnoreCurrent()
	before, warmUpErr := churn(10)
	after, err := churn(leakStarts - 10)
	if err := errors.Join(warmUpErr, err); err != nil {
		return err
	}
	fmt.Println(int64(after - before))
	// Connections may still be closing in the background, and one Find waits for under half a second.
	leaked := goleak.Find(goroutines)
	for deadline := time.Now().Add(patience / 2); leaked != nil && time.Now().Before(deadline); {
		leaked = goleak.Find(goroutines)
	}
	fmt.Println(strings.ReplaceAll(fmt.Sprint(leaked), "\n", " "))
	select {} // its connections are counted while it lives
})

const leakStarts = 100

func TestStartsAndStopsLeakNothing(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{}, oneConnection).migrated()
	child := f.spawn(churningChild)
	for range leakStarts {
		require.Equal(t, "stopped", child.line())
	}
	grown, err := strconv.Atoi(child.line())
	require.NoError(t, err)
	assert.Less(t, grown, 200<<10, "bytes of heap")
	assert.Equal(t, "<nil>", child.line(), "goroutines")
	f.awaitSQL(`select count(*) = 2 from pg_stat_activity where datname = current_database() and backend_type = 'client backend'`)
}

// shiftClock makes the functions that tell the time in this database answer with an offset.
const shiftClock = `do $$
declare
  clock record;
begin
  for clock in select proname, provolatile from pg_proc
               where proname in ('clock_timestamp', 'now', 'statement_timestamp', 'pg_postmaster_start_time') loop
    execute format($f$alter function pg_catalog.%1$s rename to true_%1$s;
      create function pg_catalog.%1$s() returns timestamptz language sql %2$s as
      'select true_%1$s() + current_setting(''test.skew'')::interval'$f$,
      clock.proname, case clock.provolatile when 'v' then 'volatile' else 'stable' end);
  end loop;
end $$`

func TestOnlyTheDatabasesClockCounts(t *testing.T) {
	t.Parallel()
	for _, skew := range []time.Duration{-90 * time.Second, 90 * time.Second} {
		t.Run(skew.String(), func(t *testing.T) {
			t.Parallel()
			f := openFixture(t, newMeteredFixture(t).url, pgwork.Options{}, withSetting("test.skew", fmt.Sprint(skew.Seconds())))
			f.exec(shiftClock)
			f.pool.Reset()
			require.WithinDuration(t, time.Now().Add(skew), f.dbNow(), patience)

			ticking, ticks := recording(auditTask)
			handler, runs := holding(t, plainTask)
			opts := pgwork.WorkOptions{Lease: steadyLease.Lease, PollInterval: time.Hour,
				Schedules: []pgwork.Schedule{{Name: "s", Cron: "@every 1s", Backfill: time.Minute, Spec: auditTask.With(0)}}}
			f.start(opts, ticking, handler).listening()
			f.start(opts, ticking, handler).listening()
			started := f.dbNow()
			cost := f.meter(func() {
				f.add(plainTask.With(0).Delay(500 * time.Millisecond))
				run := receive(t, runs)
				assert.WithinRange(t, f.dbNow(), run.RunAt, run.RunAt.Add(patience))
				for range 4 {
					tick := receive(t, ticks).Tick
					assert.WithinRange(t, f.dbNow(), tick, tick.Add(patience))
				}
				assert.NoError(t, context.Cause(run.ctx))
			})
			assert.Empty(t, runs, "the job kept its lease")
			assert.True(t, queryOne[bool](f, `select count(distinct tick) = count(*)
				and max(tick) - min(tick) = (count(*) - 1) * interval '1 second' from pgwork.jobs where task = 'audit'`), "one job a tick")
			assert.Less(t, float64(cost["look_for_work"].Calls)/f.dbNow().Sub(started).Seconds(), 60.0, "looks a second")
		})
	}
}
