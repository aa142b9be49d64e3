package test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

func repeated(job pgwork.Spec, n int) []pgwork.Spec { return slices.Repeat([]pgwork.Spec{job}, n) }

// turnsTaken returns the payloads in running order. Its runs are too slow for the worker to claim
// ahead, since a job that is given back has lost its turn.
func (f *fixture) turnsTaken(concurrency int) []int {
	f.t.Helper()
	return f.payloadsRunFor(pgwork.WorkOptions{Concurrency: concurrency}, 45*time.Millisecond)
}

func TestGroupsTakeTurns(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(slices.Concat(
		repeated(taskA.With(0), 6),
		repeated(taskA.With(1).Group("two tasks"), 3), repeated(taskB.With(1).Group("two tasks"), 3),
		repeated(taskB.With(2).Group("one task"), 6))...)
	var served [3]int
	order := f.turnsTaken(1)
	require.Len(t, order, 18)
	for _, group := range order {
		served[group]++
		require.LessOrEqual(t, slices.Max(served[:])-slices.Min(served[:]), 1, order)
	}
}

func TestGroupFloodDoesNotDelayANewcomer(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(repeated(taskA.With(0).Group("flood"), 5000)...)
	handler, runs := holding(t, taskA)
	f.start(oneAtATime, handler)
	run := receive(t, runs)
	f.add(taskA.With(1).Group("newcomer"))
	for waited := 0; run.Payload == 0; waited++ {
		require.Less(t, waited, 500)
		run.finish(nil)
		run = receive(t, runs)
	}
}

func TestGroupAloneGetsEveryWorker(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(repeated(taskA.With(0).Group("alone"), 50)...)
	handler, runs := holding(t, taskA)
	for range 2 {
		f.start(pgwork.WorkOptions{Concurrency: 4}, handler)
	}
	for range 8 {
		require.Equal(t, "alone", receive(t, runs).Group)
	}
}

func TestGroupsTakeTurnsOnlyWithinAPriority(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(slices.Concat(repeated(taskA.With(2).Group("a").Priority(1), 5), repeated(taskA.With(1).Group("b"), 5))...)
	require.Equal(t, []int{1, 1, 1, 1, 1, 2, 2, 2, 2, 2}, f.payloadsRun(oneAtATime))
}

func TestGroupsBeyondOnePageAllGetATurn(t *testing.T) {
	t.Parallel()
	const groups, each = 1500, 3
	f := newFixture(t)
	var jobs []pgwork.Spec
	for group := range groups {
		jobs = append(jobs, repeated(taskA.With(group).Group(fmt.Sprint(group)), each)...)
	}
	f.addAll(jobs...)
	order := f.turnsTaken(200)
	require.Len(t, order, groups*each)
	served := slices.Compact(slices.Sorted(slices.Values(order[:2*groups])))
	require.Equal(t, groups, len(served), "groups served in two rounds' worth of jobs")
}

func TestPrioritiesBeyondOnePageKeepTheirOrder(t *testing.T) {
	t.Parallel()
	const priorities = 1300
	f := newFixture(t)
	var jobs []pgwork.Spec
	for p := priorities - 1; p >= 0; p-- {
		jobs = append(jobs, []pgwork.Task[int]{taskA, taskA, taskA, taskB}[p%4].With(p).Priority(p))
	}
	f.addAll(jobs...)
	require.Equal(t, countTo(priorities), f.payloadsRun(oneAtATime))
}
