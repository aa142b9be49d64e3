package test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// What the tests of keys, lanes, groups, limits, schedules and workflows share.

var (
	taskA = pgwork.Task[int]{Name: "a", Backoff: noBackoff}
	taskB = pgwork.Task[int]{Name: "b", Backoff: noBackoff}
	// keptTask keeps its successes, and backs off for longer than any test.
	keptTask = pgwork.Task[int]{Name: "kept", Keep: time.Hour, Backoff: func(int) time.Duration { return time.Hour }}

	errAttempt = errors.New("this attempt fails")

	oneAtATime = pgwork.WorkOptions{Concurrency: 1}
	// neverPolling makes a test hang if a wake-up is missed.
	neverPolling = pgwork.WorkOptions{PollInterval: time.Hour}
	// rescuing looks for dead workers often, with a lease that a loaded machine still renews in time.
	rescuing = pgwork.WorkOptions{Lease: 3 * time.Second}

	badNames = []string{"", strings.Repeat("x", 513), "nul\x00", "\xff"}
)

// payloadsRun works taskA and taskB until they are idle, and returns the payloads in running order.
func (f *fixture) payloadsRun(opts pgwork.WorkOptions) []int {
	f.t.Helper()
	return f.payloadsRunFor(opts, 0)
}

func (f *fixture) payloadsRunFor(opts pgwork.WorkOptions, each time.Duration) (payloads []int) {
	f.t.Helper()
	var mu sync.Mutex
	note := func(_ context.Context, job *pgwork.Job[int]) error {
		mu.Lock()
		payloads = append(payloads, job.Payload)
		mu.Unlock()
		time.Sleep(each)
		return nil
	}
	f.drain(opts, taskA.Handler(note), taskB.Handler(note))
	return payloads
}

// holdRuns starts a worker that hands each run of the task to the test.
func (f *fixture) holdRuns(task pgwork.Task[int]) <-chan *heldRun[int] {
	handler, runs := holding(f.t, task)
	f.start(neverPolling, handler).listening()
	return runs
}

// nextRun returns the next run, which must have this payload.
func (f *fixture) nextRun(runs <-chan *heldRun[int], payload int) *heldRun[int] {
	f.t.Helper()
	run := receive(f.t, runs)
	require.Equal(f.t, payload, run.Payload)
	return run
}

// requireBlocked waits until the workers have looked at every change so far, and then checks the jobs.
func (f *fixture) requireBlocked(ids ...int64) {
	f.t.Helper()
	f.awaitSQL(`select not exists (select from pgwork.marker where due_at <= now())`)
	for _, id := range ids {
		require.Equal(f.t, pgwork.StateBlocked, f.job(id).State, "job %d", id)
	}
}

const leftoversQuery = `select concat_ws(' ',
	(select 'job' || json_agg(j) from pgwork.job j where finished_at is null or lease is not null or lane_place is not null),
	(select 'lease' || json_agg(l) from pgwork.lease l),
	(select 'key' || json_agg(k) from pgwork.job_key k),
	(select 'edge' || json_agg(e) from pgwork.edge e),
	(select 'marker' || json_agg(m) from pgwork.marker m),
	(select 'turn' || json_agg(t) from pgwork.turn t),
	(select 'usage' || json_agg(u) from pgwork.usage u where running > 0),
	(select 'step' || json_agg(s) from pgwork.step s where job_id not in (select id from pgwork.job)))`

// awaitNoLeftovers waits until only finished jobs remain. It needs a running worker.
func (f *fixture) awaitNoLeftovers() {
	f.t.Helper()
	var left string
	becomes(func() bool {
		left = queryOne[string](f, leftoversQuery)
		return left == ""
	})
	require.Empty(f.t, fmt.Sprintf("%.3000s", left))
}

func (f *fixture) jobsInView() int {
	f.t.Helper()
	return queryOne[int](f, `select count(*) from pgwork.jobs`)
}

// revive and erase do what an operator's retry and delete do, and report whether they could.
func (f *fixture) revive(id int64) bool {
	f.t.Helper()
	return queryOne[int](f, `select pgwork.retry_jobs($1)`, []int64{id}) == 1
}

func (f *fixture) erase(id int64) bool {
	f.t.Helper()
	return queryOne[int](f, `select pgwork.delete_jobs($1)`, []int64{id}) == 1
}

// lockingJob returns an open transaction that holds a job's row.
func (f *fixture) lockingJob(id int64) pgx.Tx {
	f.t.Helper()
	tx := f.begin()
	_, err := tx.Exec(f.ctx, `select from pgwork.job where id = $1 for update`, id)
	require.NoError(f.t, err)
	return tx
}

var stallingWorker = registerChild("stalling worker", func(ctx context.Context, q *pgwork.Queue, _ []string) error {
	return q.Work(ctx, &pgwork.WorkOptions{Lease: time.Second}, taskA.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		fmt.Println(job.Payload)
		select {}
	}))
})

// stallInChild starts a process that takes a job of taskA with this payload and never finishes it.
func (f *fixture) stallInChild(payload int) *childProcess {
	f.t.Helper()
	child := f.spawn(stallingWorker)
	require.Equal(f.t, fmt.Sprint(payload), child.line())
	return child
}

// crowd measures how many runs of each name overlap.
type crowd struct {
	mu        sync.Mutex
	now, peak map[string]int
}

func newCrowd() *crowd { return &crowd{now: map[string]int{}, peak: map[string]int{}} }

// stay counts a run for d.
func (c *crowd) stay(name string, d time.Duration) {
	c.mu.Lock()
	c.now[name]++
	c.peak[name] = max(c.peak[name], c.now[name])
	c.mu.Unlock()
	time.Sleep(d)
	c.mu.Lock()
	c.now[name]--
	c.mu.Unlock()
}

func (c *crowd) most(name string) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.peak[name]
}

func countTo(n int) []int {
	numbers := make([]int, n)
	for i := range numbers {
		numbers[i] = i
	}
	return numbers
}
