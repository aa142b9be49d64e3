package test

import (
	"context"
	"fmt"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// Work that is held costs nothing until it can run.

// inGroups returns a job for each of n groups, which are numbered after a prefix.
func inGroups(job pgwork.Spec, prefix string, n int) []pgwork.Spec {
	jobs := make([]pgwork.Spec, n)
	for i := range jobs {
		jobs[i] = job.Group(fmt.Sprint(prefix, i))
	}
	return jobs
}

// stalling returns a handler whose jobs with a negative payload run until the worker stops. It counts
// those, and sends the others.
func stalling(task pgwork.Task[int]) (_ pgwork.Handler, stalled *atomic.Int64, ran <-chan *pgwork.Job[int]) {
	stalled, others := &atomic.Int64{}, make(chan *pgwork.Job[int], 1<<15)
	return task.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		if job.Payload >= 0 {
			others <- job
			return nil
		}
		stalled.Add(1)
		<-ctx.Done()
		return ctx.Err()
	}), stalled, others
}

const dueTurns = `select count(*) from pgwork.turn where due_at <= now()`

func TestHeldGroupsCostANewJobNothing(t *testing.T) {
	t.Parallel()
	const atLimit, spent, snoozed = 3000, 10_000, 100_000
	f := newMeteredFixture(t)
	f.limitGroup("busy:*", pgwork.Limit{Concurrency: 1})
	f.limitGroup("spent:*", onceAnHour)
	for range 2 {
		f.addAll(append(inGroups(taskA.With(-1), "busy:", atLimit), inGroups(taskA.With(0), "spent:", spent)...)...)
	}
	handler, stalled, ran := stalling(taskA)
	f.start(pgwork.WorkOptions{Concurrency: atLimit + 1000, PollInterval: time.Hour}, handler).listening()
	for range spent {
		receive(t, ran)
	}
	eventually(t, "each busy group runs one job", func() bool { return stalled.Load() == atLimit })
	require.Less(t, queryOne[int](f, dueTurns), atLimit/2, "the claim that uses an allowance up puts the group off")

	// Nobody has found out yet that these are held.
	f.exec(`insert into pgwork.hold select 'group', 'snoozed:' || n, now() + '1 hour' from generate_series(0, $1) n`, snoozed)
	f.addAll(inGroups(taskA.With(0), "snoozed:", snoozed)...)
	newJobs := []pgwork.Spec{taskA.With(1), taskA.With(1).Group("new"), taskA.With(1).Group("spent:new")}
	for _, job := range newJobs {
		id := f.add(job)
		require.Equal(t, id, receive(t, ran).ID)
	}
	assert.Greater(t, queryOne[int](f, dueTurns), snoozed/2, "new jobs don't wait for that")
	for left := snoozed; left > 0; { // as long as it makes progress
		before := left
		eventually(t, "groups are put off", func() bool { left = queryOne[int](f, dueTurns); return left < before })
	}

	f.exec(`vacuum pgwork.turn`)
	f.limitTask("b", pgwork.Limit{Concurrency: 10})
	f.awaitSQL(`select not exists (select from pgwork.limit_change)`)
	cost := f.meter(func() {
		f.addAll(newJobs[0], newJobs[1], taskA.With(1).Priority(9))
		f.drain(pgwork.WorkOptions{}, handler) // a fresh worker
		for range 3 {
			receive(t, ran)
		}
	})
	for _, function := range []string{"look_for_work", "claim_jobs"} {
		assert.Less(t, cost[function].Calls, 100, function)
		assert.Less(t, cost[function].Buffers, 5000, function)
	}
	assert.EqualValues(t, atLimit, stalled.Load())
	assert.Empty(t, ran)
}

func TestHeldGroupRunsOnAnotherWorkerAsSoonAsItMay(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitGroup("g", pgwork.Limit{Concurrency: 1})
	first, second := f.holdRuns(taskA), f.holdRuns(taskB)
	f.add(taskA.With(0).Group("g"))
	run := f.nextRun(first, 0)
	f.add(taskB.With(1).Group("g").Priority(7))
	f.awaitSQL(`select count(*) = 1 from pgwork.turn where due_at > now() + '1 minute'`)
	run.finish(nil)
	f.nextRun(second, 1)
}

func TestChangedPatternFreesAllOfItsGroups(t *testing.T) {
	t.Parallel()
	const groups = 4500 // more than two pages
	f := newFixture(t)
	f.limitGroup("t:*", onceAnHour)
	f.limitGroup("u:*", onceAnHour)
	for range 2 {
		f.addAll(append(inGroups(taskA.With(0), "t:", groups), inGroups(taskA.With(0), "u:", 10)...)...)
	}
	require.Len(t, f.payloadsRun(pgwork.WorkOptions{Concurrency: 500}), groups+10)
	f.limitGroup("t:*", pgwork.Limit{})
	require.Len(t, f.payloadsRun(pgwork.WorkOptions{Concurrency: 500}), groups)
}

func TestOnlyAStartSpendsARate(t *testing.T) {
	t.Parallel()
	for name, limited := range map[string]pgwork.Spec{"task": taskA.With(0), "group": taskA.With(0).Group("g")} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			if limit := (pgwork.Limit{Rate: 30, Per: time.Hour}); name == "task" {
				f.limitTask("a", limit)
			} else {
				f.limitGroup("g", limit)
			}
			f.addAll(numbered(taskB, 20_000)...)
			var slow, quick atomic.Int64
			f.start(pgwork.WorkOptions{},
				taskA.Handler(func(context.Context, *pgwork.Job[int]) error {
					slow.Add(1)
					time.Sleep(300 * time.Millisecond)
					return nil
				}),
				taskB.Handler(func(context.Context, *pgwork.Job[int]) error {
					quick.Add(1)
					time.Sleep(2 * time.Millisecond)
					return nil
				}))
			eventually(t, "the worker claims ahead", func() bool { return quick.Load() > 500 })
			f.addAll(repeated(limited.Priority(-1), 31)...)
			f.awaitSQL(`select count(*) = 1 from pgwork.jobs where task = 'a'`)
			assert.EqualValues(t, 30, slow.Load())
			assert.Equal(t, 30, queryOne[int](f, `select sum(jobs) from pgwork.charge`))
		})
	}
}

func TestLostTurnsAndWrongCountsAreMended(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitGroup("t:*", pgwork.Limit{Concurrency: 1})
	f.addAll(inGroups(taskA.With(0), "t:", 4500)...)
	f.exec(`delete from pgwork.turn`) // as after an upgrade
	require.Len(t, f.payloadsRun(pgwork.WorkOptions{Concurrency: 500}), 4500)

	f.exec(`insert into pgwork.usage (scope, name, changed_at, running) values ('group', 't:wrong', now(), 5)`)
	require.NoError(t, f.Cancel(f.ctx, f.pool, f.add(taskB.With(0).Group("nobody works this"))))
	f.add(taskA.With(1).Group("t:wrong"))
	handler, ran := recording(taskA)
	f.start(rescuing, handler)
	receive(t, ran)
	f.awaitNoLeftovers()
}

func TestGroupFloodOfSingleEnqueuesGetsOneTurn(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for i := range 20 {
		f.add(taskA.With(i).Group("flood"))
	}
	f.addAll(taskA.With(100).Group("other"), taskA.With(101).Group("other"))
	require.Equal(t, []int{0, 100, 1, 101, 2, 3}, f.turnsTaken(1)[:6])
}

func TestWorkUntilIdleWaitsOutAnotherWorkersLock(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for round := range 30 {
		f.addAll(numbered(taskA, 20)...)
		summary, ran := recording(taskB)
		f.drain(pgwork.WorkOptions{Concurrency: 20}, summary, taskA.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
			_, err := f.Enqueue(ctx, f.pool, taskB.With(0).Debounce("summary").AfterFinished(job.ID))
			return err
		}))
		require.NotEmpty(t, ran)
		require.Zero(t, queryOne[int](f, `select count(*) from pgwork.jobs where state <> 'canceled'`), "round %d", round)
	}
}

func TestSuspectsAreNarrowedDownByHalves(t *testing.T) {
	t.Parallel()
	for crashes, together := range map[int]int64{2: 100, 3: 50, 4: 25, 5: 1} {
		t.Run(fmt.Sprint(crashes), func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.addAll(repeated(taskA.With(-1), 100)...)
			f.exec(`update pgwork.job set crashes = $1`, crashes)
			handler, stalled, _ := stalling(taskA)
			f.start(pgwork.WorkOptions{Concurrency: 100}, handler)
			f.awaitSQL(`select count(*) = $1 from pgwork.job where run_at > created_at`, 100-together) // put off
			eventually(t, "the rest run", func() bool { return stalled.Load() == together })
		})
	}
}

func TestChangedPatternLeavesTheGroupsOfALongerOneHeld(t *testing.T) {
	t.Parallel()
	const held, around = 9000, 10
	f := newFixture(t)
	f.limitGroup("t:*", onceAnHour)
	f.limitGroup("t:m:*", onceAnHour)
	for range 2 {
		f.addAll(slices.Concat(inGroups(taskA.With(0), "t:m:", held), inGroups(taskA.With(0), "t:m:é", around),
			inGroups(taskA.With(0), "t:a", around), inGroups(taskA.With(0), "t:m;", around))...)
	}
	require.Len(t, f.payloadsRun(pgwork.WorkOptions{Concurrency: 500}), held+3*around)
	f.limitGroup("t:*", pgwork.Limit{})
	for range 2 { // one page reaches the longer pattern, and the next goes on after it
		f.exec(`select pgwork.apply_limit_changes()`)
	}
	assert.Zero(t, queryOne[int](f, `select count(*) from pgwork.limit_change`))
	assert.Equal(t, 2*around, queryOne[int](f, dueTurns))
	assert.Len(t, f.payloadsRun(pgwork.WorkOptions{}), 2*around)
}
