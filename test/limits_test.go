package test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

var onceAnHour = pgwork.Limit{Rate: 1, Per: time.Hour}

func (f *fixture) limitTask(name string, l pgwork.Limit) {
	f.t.Helper()
	require.NoError(f.t, f.LimitTask(f.ctx, f.pool, name, l))
}

func (f *fixture) limitGroup(name string, l pgwork.Limit) {
	f.t.Helper()
	require.NoError(f.t, f.LimitGroup(f.ctx, f.pool, name, l))
}

// recordClaims notes when the database hands out each job, which a handler's start only trails.
func (f *fixture) recordClaims() {
	f.t.Helper()
	f.exec(`create table claims (at timestamptz, group_name text);
		create function note_claim() returns trigger language plpgsql as $$
		begin insert into public.claims values (clock_timestamp(), new.group_name); return null; end $$;
		create trigger note after update on pgwork.job for each row
		when (old.lease is null and new.lease is not null) execute function note_claim()`)
}

// requireRate checks every window of a group's recorded claims, and returns how many there were.
func (f *fixture) requireRate(group string, rate int, per time.Duration) int {
	f.t.Helper()
	claims := queryOne[[]time.Time](f, `select array_agg(at order by at) from claims where group_name = $1`, group)
	for i := rate; i < len(claims); i++ {
		require.GreaterOrEqual(f.t, claims[i].Sub(claims[i-rate]), per)
	}
	return len(claims)
}

func TestLimitConcurrencyHoldsOverAllWorkers(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitTask("a", pgwork.Limit{Concurrency: 3})
	f.limitGroup("tenant:*", pgwork.Limit{Concurrency: 2})
	tasks, groups := newCrowd(), newCrowd()
	run := func(_ context.Context, job *pgwork.Job[int]) error {
		assert.Equal(t, 1, job.Attempt)
		var both sync.WaitGroup
		both.Go(func() { tasks.stay(job.Task, 5*time.Millisecond) })
		groups.stay(job.Group, 5*time.Millisecond)
		both.Wait()
		return nil
	}
	for range 3 {
		f.start(neverPolling, taskA.Handler(run), taskB.Handler(run))
	}
	var jobs []pgwork.Spec
	for i := range 120 {
		jobs = append(jobs, []pgwork.Task[int]{taskA, taskB}[i%2].With(i).Group(fmt.Sprint("tenant:", i%3)))
	}
	f.addAll(jobs...)
	f.awaitNoLeftovers()
	assert.LessOrEqual(t, tasks.most("a"), 3)
	for i := range 3 {
		assert.LessOrEqual(t, groups.most(fmt.Sprint("tenant:", i)), 2)
	}
}

func TestLimitRateHoldsInEveryWindow(t *testing.T) {
	t.Parallel()
	const rate, per, total = 10, 200 * time.Millisecond, 50
	f := newFixture(t)
	f.limitTask("a", pgwork.Limit{Rate: rate, Per: per})
	f.addAll(numbered(taskA, total)...)
	f.recordClaims()
	handler, _ := recording(taskA)
	for range 3 {
		f.start(neverPolling, handler)
	}
	f.awaitNoLeftovers()
	require.GreaterOrEqual(t, f.requireRate("", rate, per), total)
	f.awaitSQL(`select not exists (select from pgwork.charge)`)
}

func TestLimitedJobsAreNotClaimedAhead(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitTask("a", pgwork.Limit{Rate: 1000, Per: time.Hour})
	f.addAll(numbered(taskA, 200)...)
	stalled := make(chan bool, 200)
	f.start(pgwork.WorkOptions{Concurrency: 2}, taskA.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		if job.Payload >= 100 { // after many quick jobs, which would make a worker claim ahead
			stalled <- true
			<-ctx.Done()
		}
		return nil
	}))
	receive(t, stalled)
	receive(t, stalled)
	require.Equal(t, 102, queryOne[int](f, `select sum(jobs) from pgwork.charge`))
}

func TestLimitChangesApplyToRunningWorkers(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	f.add(taskA.With(0))
	unlimited := f.nextRun(runs, 0)
	f.limitTask("a", pgwork.Limit{Concurrency: 2})
	ids := f.addAll(taskA.With(1), taskA.With(2), taskA.With(3), taskA.With(4))
	f.nextRun(runs, 1)
	held := f.job(ids[1])
	require.Equal(t, []any{pgwork.StateReady, 0}, []any{held.State, held.Attempt}, "a job from before the limit counts")
	unlimited.finish(nil)
	f.nextRun(runs, 2)

	f.limitTask("a", onceAnHour)
	f.nextRun(runs, 3)
	require.Equal(t, pgwork.StateReady, f.job(ids[3]).State)
	f.limitTask("a", pgwork.Limit{})
	f.nextRun(runs, 4)
}

func TestLimitOfAGroupIsItsOwnOrTheLongestPattern(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for name, rate := range map[string]int{"*": 1, "t:*": 2, "t:big:*": 3, "t:big:7": 4, "%_": 5} {
		f.limitGroup(name, pgwork.Limit{Rate: rate, Per: time.Hour})
	}
	tx := f.begin()
	require.NoError(t, f.LimitGroup(f.ctx, tx, "t:1", pgwork.Limit{Rate: 5, Per: time.Hour}))
	require.NoError(t, tx.Rollback(f.ctx))
	f.addAll(repeated(taskA.With(-1), 6)...)
	for i, group := range []string{"other", "t:1", "t:2", "t:big:1", "t:big:7"} {
		f.addAll(slices.Concat(repeated(taskA.With(i).Group(group), 3), repeated(taskB.With(i).Group(group), 3))...)
	}
	ran := map[int]int{}
	for _, group := range f.payloadsRun(pgwork.WorkOptions{Concurrency: 50}) {
		ran[group]++
	}
	require.Equal(t, map[int]int{-1: 6, 0: 1, 1: 2, 2: 2, 3: 3, 4: 4}, ran)
}

func TestLimitedGroupKeepsItsOrderAcrossTasks(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitGroup("g", pgwork.Limit{Concurrency: 1})
	var jobs []pgwork.Spec
	for i := range 12 {
		jobs = append(jobs, []pgwork.Task[int]{taskA, taskB}[i%2].With(i).Group("g"))
	}
	f.addAll(jobs...)
	require.Equal(t, countTo(12), f.payloadsRun(pgwork.WorkOptions{}))
}

func TestLimitedTaskIsSharedByTurns(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitTask("a", pgwork.Limit{Rate: 6, Per: time.Hour})
	for group := range 3 {
		f.addAll(repeated(taskA.With(group).Group(fmt.Sprint(group)), 20)...)
	}
	require.ElementsMatch(t, []int{0, 0, 1, 1, 2, 2}, f.payloadsRun(pgwork.WorkOptions{Concurrency: 30}))
}

func TestLimitsDoNotHoldUpOtherWork(t *testing.T) {
	t.Parallel()
	const groups = 1200 // more than a worker lists at once
	f := newFixture(t)
	f.limitGroup("held:*", onceAnHour)
	var jobs []pgwork.Spec
	for group := range groups {
		jobs = append(jobs, repeated(taskA.With(0).Group(fmt.Sprint("held:", group)), 2)...)
	}
	f.addAll(jobs...)
	handler, ran := recording(taskA)
	f.start(pgwork.WorkOptions{Concurrency: 100, PollInterval: time.Hour}, handler)
	for range groups {
		receive(t, ran)
	}
	for _, job := range []pgwork.Spec{taskA.With(1), taskA.With(1).Group("sorts last"), taskA.With(1).Priority(9)} {
		id := f.add(job)
		require.Equal(t, id, receive(t, ran).ID)
	}
}

func TestLimitIsFreedByACrash(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitTask("a", pgwork.Limit{Concurrency: 1})
	f.addAll(taskA.With(1), taskA.With(2))
	f.stallInChild(1).kill()
	handler, ran := recording(taskA)
	f.start(rescuing, handler)
	f.awaitNoLeftovers()
	require.Len(t, ran, 2)
}

func TestSnoozeGroupHoldsTheWholeGroup(t *testing.T) {
	t.Parallel()
	const pause = 500 * time.Millisecond
	f := newFixture(t)
	runs, otherWorker := f.holdRuns(keptTask), f.holdRuns(taskB)
	id := f.add(keptTask.With(1).Group("g"))
	f.nextRun(runs, 1).finish(pgwork.SnoozeGroup(pause))
	var until time.Time
	eventually(t, "the snooze is stored", func() bool {
		job := f.job(id)
		until = job.RunAt
		return until.After(job.CreatedAt)
	})
	f.add(taskB.With(2).Group("g"))
	f.nextRun(otherWorker, 2)
	require.True(t, queryOne[bool](f, `select clock_timestamp() >= $1`, until))

	again := f.nextRun(runs, 1)
	require.Equal(t, 1, again.Attempt)
	again.finish(pgwork.SnoozeGroup(time.Hour))
	f.awaitState(id, pgwork.StateScheduled)
	f.addAll(taskB.With(0).Group("g").Priority(-1), taskB.With(3).Group("other"))
	f.nextRun(otherWorker, 3)
}

func TestSnoozeGroupWithoutAGroupHoldsOneJob(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	id := f.add(taskA.With(1))
	f.nextRun(runs, 1).finish(pgwork.SnoozeGroup(time.Hour))
	f.awaitState(id, pgwork.StateScheduled)
	f.add(taskA.With(2))
	f.nextRun(runs, 2)
}

func TestLimitBadInputStoresNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, set := range []func(context.Context, pgwork.DB, string, pgwork.Limit) error{f.LimitTask, f.LimitGroup} {
		for _, l := range []pgwork.Limit{
			{Concurrency: -1}, {Rate: -1, Per: time.Second}, {Rate: 1}, {Per: time.Second}, {Rate: 1, Per: -time.Second},
			{Rate: 1, Per: time.Microsecond},
		} {
			require.ErrorIs(t, set(f.ctx, f.pool, "a", l), pgwork.ErrInvalid, "%+v", l)
		}
		for _, name := range badNames {
			require.ErrorIs(t, set(f.ctx, f.pool, name, onceAnHour), pgwork.ErrInvalid)
		}
	}
	require.Zero(t, queryOne[int](f, `select count(*) from pgwork.limit_rule`))
}
