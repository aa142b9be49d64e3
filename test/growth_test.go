package test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// What an operation costs doesn't grow with what stands around it. Costs are buffers and statements.

var (
	probeTask  = pgwork.Task[int]{Name: "probe", Backoff: noBackoff}
	probeLimit = pgwork.Limit{Concurrency: 1_000_000, Rate: 1_000_000, Per: time.Hour}
)

const (
	failsOnce = iota + 1
	usesAStep
	hasAThen
)

func probe(ctx context.Context, job *pgwork.Job[int]) (err error) {
	switch {
	case job.Payload < 0:
		<-ctx.Done()
	case job.Payload == failsOnce && job.Attempt == 1:
		err = errBoom
	case job.Payload == usesAStep:
		_, err = pgwork.Step(ctx, job, "step", func(context.Context) (int, error) { return 0, nil })
	case job.Payload == hasAThen:
		job.Then(probeTask.With(0))
	}
	return err
}

// operate passes a job with each feature through a running worker, one at a time.
func operate(f *fixture) {
	plain := probeTask.With(0)
	for range 3 {
		for _, job := range []pgwork.Spec{
			plain, plain.Priority(1), plain.Delay(time.Millisecond), plain.Group("free"), plain.Group("limited:1"), plain.Lane("lane"),
			plain.Debounce("key"), probeTask.With(failsOnce), probeTask.With(usesAStep), probeTask.With(hasAThen),
		} {
			f.awaitState(f.add(job), stateGone)
		}
		f.awaitState(f.add(plain.After(f.add(plain.Delay(5*time.Millisecond)))), stateGone)
		require.NoError(f.t, f.Cancel(f.ctx, f.pool, f.add(plain.Delay(time.Hour).Unique("canceled"))))
	}
}

// specs returns the jobs numbered from "from" up to "to".
func specs(from, to int, job func(name string) pgwork.Spec) (jobs []pgwork.Spec) {
	for i := from; i < to; i++ {
		jobs = append(jobs, job(fmt.Sprint(i)))
	}
	return jobs
}

// A surrounding is something that a queue can have many of. Its grow adds those numbered from "from" up to "to".
type surrounding struct {
	n    int
	grow func(f *fixture, from, to int)
}

func ofJobs(n int, job func(name string) pgwork.Spec) surrounding {
	return surrounding{n, func(f *fixture, from, to int) { f.addAll(specs(from, to, job)...) }}
}

func ofRunningJobs(n int, job func(name string) pgwork.Spec) surrounding {
	return surrounding{n, func(f *fixture, from, to int) {
		f.addAll(specs(from, to, job)...)
		f.awaitSQL(`select count(*) = $1 from pgwork.jobs where state = 'running'`, to)
	}}
}

var surroundings = map[string]surrounding{
	"another task's jobs and keys": ofJobs(2000, func(name string) pgwork.Spec { return taskB.With(0).Unique(name).Group(name) }),
	"delayed jobs":                 ofJobs(2000, func(string) pgwork.Spec { return probeTask.With(0).Delay(time.Hour).Priority(-1) }),
	"blocked lanes":                ofJobs(2000, func(name string) pgwork.Spec { return taskB.With(0).Lane(name[:1]) }),
	"running jobs":                 ofRunningJobs(2000, func(string) pgwork.Spec { return probeTask.With(-1) }),
	"running jobs under one limit": ofRunningJobs(500, func(string) pgwork.Spec { return probeTask.With(-1).Group("limited:1") }),
	"running jobs under a pattern": ofRunningJobs(500, func(name string) pgwork.Spec { return probeTask.With(-1).Group("limited:" + name) }),
	"held groups": {1000, func(f *fixture, from, to int) {
		f.limitGroup("held:*", onceAnHour)
		jobs := specs(from, to, func(name string) pgwork.Spec { return probeTask.With(0).Group("held:" + name) })
		f.addAll(append(jobs, jobs...)...)
		f.awaitSQL(`select count(*) = $1 from pgwork.jobs where group_name like 'held:%'`, to)
		f.awaitSQL(`select not exists (select from pgwork.turn where due_at <= now())`)
		f.exec(`vacuum (index_cleanup on) pgwork.turn`) // until then, a look from the start walks the pages that they were put off from
	}},
	"rules": {500, func(f *fixture, from, to int) {
		f.exec(`select count(pgwork.set_limit('group', 'prefix:' || n || ':*', 5, null, null)) from generate_series($1::int, $2) n`, from, to)
	}},
	"schedules": {500, func(f *fixture, from, to int) {
		f.exec(`select count(pgwork.set_schedule(n::text, false, '@yearly', 'UTC', '0', now() + '1 day', 'b', '0', null, false))
			from generate_series($1::int, $2) n`, from, to)
	}},
	"finished jobs under an old snapshot": {2000, func(f *fixture, from, to int) {
		f.openSnapshot()
		f.addAll(specs(from, to, func(name string) pgwork.Spec {
			return probeTask.With(0).Group([]string{"free", "limited:1"}[len(name)%2])
		})...)
		f.addAll(specs(from, to, func(string) pgwork.Spec { return probeTask.With(0) })...)
		f.awaitSQL(`select not exists (select from pgwork.jobs where finished_at is null)`)
	}},
}

func requireNoGrowth(t *testing.T, small, large map[string]meterReading) {
	t.Helper()
	// The others are paced by timers, whatever the number of operations.
	for _, function := range []string{
		"enqueue", "enqueue_one", "look_for_work", "claim_jobs", "settle_jobs", "promote", "advance_and_tell", "store_steps", "cancel_job", "get_jobs",
	} {
		before, after := small[function], large[function]
		require.Positive(t, min(before.Calls, after.Calls), function)
		bound := 2*before.Buffers/before.Calls + 30
		if function == "look_for_work" { // those that read from the start are rationed by time, so their share varies
			bound *= 2
		}
		assert.Less(t, after.Buffers/after.Calls, bound, "buffers for each %s", function)
	}
	for _, function := range []string{"look_for_work", "claim_jobs", "settle_jobs"} {
		assert.Less(t, large[function].Calls, 3*small[function].Calls, "calls of %s", function)
	}
}

func TestCostsDoNotGrowWithTheirSurroundings(t *testing.T) {
	t.Parallel()
	server := newMeteredServer(t)
	for name, around := range surroundings {
		t.Run(name, func(t *testing.T) {
			f := meteredFixture(t, server)
			f.limitGroup("limited:*", probeLimit)
			f.start(pgwork.WorkOptions{Concurrency: 30_000, PollInterval: time.Hour}, probeTask.Handler(probe)).listening()
			measure := func(from, to int) map[string]meterReading {
				around.grow(f, from, to)
				f.awaitState(f.add(probeTask.With(0)), stateGone) // another task's jobs don't wake the worker
				f.awaitSQL(`select not exists (select from pgwork.limit_change)`)
				f.requireBlocked()
				operate(f) // passes the dead index entries that growing has left
				return f.meter(func() { operate(f) })
			}
			requireNoGrowth(t, measure(0, around.n), measure(around.n, 10*around.n))
		})
	}
}

func TestCostsDoNotGrowWithDeclaredTasks(t *testing.T) {
	t.Parallel()
	f := newMeteredFixture(t)
	f.addAll(specs(0, 2000, func(name string) pgwork.Spec { return pgwork.Task[int]{Name: name + " unworked"}.With(0) })...)
	measure := func(tasks int) map[string]meterReading {
		handlers := []pgwork.Handler{probeTask.Handler(probe)}
		for i := 1; i < tasks; i++ {
			handlers = append(handlers, pgwork.Task[int]{Name: fmt.Sprint(i)}.Handler(probe))
		}
		w := f.start(neverPolling, handlers...).listening()
		defer w.stop()
		f.awaitRest()
		return f.meter(func() {
			for _, job := range numbered(probeTask, 4) {
				for _, job := range []pgwork.Spec{job, job.Group("g"), job.Lane("l"), job.Delay(time.Millisecond)} {
					f.awaitState(f.add(job), stateGone)
				}
			}
		})
	}
	one, many := measure(1)["look_for_work"], measure(300)["look_for_work"]
	assert.Less(t, many.Buffers/many.Calls, 2*one.Buffers/one.Calls+20)
}

func TestIdleWorkersOfAnotherTaskAreNotWoken(t *testing.T) {
	t.Parallel()
	f := newMeteredFixture(t)
	f.start(neverPolling, probeTask.Handler(probe)).listening()
	calls := func() int {
		f.awaitRest()
		return f.meter(func() {
			for _, job := range numbered(probeTask, 20) {
				f.awaitState(f.add(job), stateGone)
			}
		})["look_for_work"].Calls
	}
	alone := calls()
	for range 49 {
		f.start(neverPolling, succeeding(taskB)).listening()
	}
	assert.Less(t, calls(), 3*alone+49)
}
