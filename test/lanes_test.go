package test

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// laneWorker writes the start and the end of each run to a table.
var laneWorker = registerChild("lane worker", func(ctx context.Context, q *pgwork.Queue, _ []string) error {
	run := func(ctx context.Context, jobs []*pgwork.Job[int]) error {
		for _, event := range []string{"start", "end"} {
			for _, job := range jobs {
				if _, err := q.Pool().Exec(ctx, `insert into events (lane, what) values ($1, $2)`, job.Lane, fmt.Sprint(event, job.Payload)); err != nil {
					return err
				}
			}
		}
		return nil
	}
	return q.Work(ctx, &pgwork.WorkOptions{OnStatus: func(pgwork.Status) { fmt.Println("up") }},
		taskA.BatchHandler(5, run), taskB.BatchHandler(1, run))
})

func TestLaneRunsInOrderAcrossTasksAndProcesses(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.exec(`create table events (n serial, lane text, what text)`)
	for range 3 {
		f.spawn(laneWorker).line()
	}
	var jobs []pgwork.Spec
	var want []string
	for i := range 12 {
		task := []pgwork.Task[int]{taskA, taskA, taskB}[i%3]
		jobs = append(jobs, task.With(i).Lane("bulk").Priority(-i).Group(fmt.Sprint(i)))
		f.add(task.With(i).Lane("single"))
		f.exec(`select pgwork.add_job($1, to_json($2::int), 'sql')`, task.Name, i)
		want = append(want, fmt.Sprint("start", i), fmt.Sprint("end", i))
	}
	f.addAll(jobs...)
	f.exec(`select pgwork.add_jobs(array(select ('a', to_json(n), 'bulk sql', null, null, null, null, null)::pgwork.job_spec
		from generate_series(0, 11) n))`)
	f.awaitNoLeftovers()
	for _, lane := range []string{"bulk", "single", "sql", "bulk sql"} {
		require.Equal(t, want, queryOne[[]string](f, `select array_agg(what order by n) from events where lane = $1`, lane), lane)
	}
}

func TestLaneRetryAndSnoozeHoldTheirPlace(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(keptTask)
	ids := f.addAll(keptTask.With(1).Lane("l"), keptTask.With(2).Lane("l"))
	f.nextRun(runs, 1).finish(pgwork.Snooze(20 * time.Millisecond))
	f.nextRun(runs, 1).finish(errAttempt)
	f.awaitState(ids[0], pgwork.StateScheduled)
	f.requireBlocked(ids[1], f.add(keptTask.With(3).Lane("l")))
	require.True(t, f.revive(ids[0]))
	for payload := 1; payload <= 3; payload++ {
		f.nextRun(runs, payload).finish(nil)
	}
}

func TestLaneHeadKeepsItsPlaceWhenThrottled(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	ids := f.addAll(taskA.With(1).Throttle("k").Lane("l"), taskA.With(2).Lane("l"))
	f.nextRun(runs, 1).finish(pgwork.Snooze(time.Hour))
	f.awaitState(ids[0], pgwork.StateScheduled)
	require.Equal(t, ids[0], f.add(taskA.With(3).Throttle("k").Lane("l")))
	f.requireBlocked(ids[1])
}

func TestLaneJobForLaterJoinsWhenDue(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	ids := f.addAll(taskA.With(0).Lane("l").Delay(time.Hour), taskA.With(3).Lane("l").Delay(50*time.Millisecond),
		taskA.With(1).Lane("l"), taskA.With(2).Lane("l"))
	first := f.nextRun(runs, 1)
	f.awaitState(ids[1], pgwork.StateBlocked)
	f.add(taskA.With(4).Lane("l"))
	first.finish(nil)
	for payload := 2; payload <= 4; payload++ {
		f.nextRun(runs, payload).finish(nil)
	}
}

func TestLaneMovesOnHoweverItsHeadEnds(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(keptTask)
	cancel := func(id int64) { require.NoError(t, f.Cancel(f.ctx, f.pool, id)) }
	erase := func(id int64) { require.True(t, f.erase(id)) }
	pair := func() (head *heldRun[int], second int64) {
		second = f.addAll(keptTask.With(1).Lane("l"), keptTask.With(2).Lane("l"))[1]
		return f.nextRun(runs, 1), second
	}

	head, _ := pair()
	head.finish(pgwork.Permanent(errAttempt))
	f.nextRun(runs, 2).finish(nil)
	for _, end := range []func(int64){cancel, erase} {
		head, second := pair()
		end(head.ID)
		receive(t, head.ctx.Done())
		f.requireBlocked(second) // until the handler has returned
		head.finish(head.ctx.Err())
		f.nextRun(runs, 2).finish(nil)

		head, _ = pair()
		head.finish(errAttempt)
		f.awaitState(head.ID, pgwork.StateScheduled)
		end(head.ID)
		f.nextRun(runs, 2).finish(nil)
	}
	head, _ = pair()
	tx := f.begin()
	require.NoError(t, head.Complete(f.ctx, tx))
	require.NoError(t, tx.Commit(f.ctx))
	head.finish(nil)
	f.nextRun(runs, 2).finish(nil)
	f.awaitNoLeftovers()
}

func TestLaneSurvivesAKillOnTheLastAttempt(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(taskA.With(1).Lane("l").MaxAttempts(1), taskA.With(2).Lane("l"))
	f.stallInChild(1).kill()
	handler, runs := holding(t, taskA)
	f.start(rescuing, handler)
	f.nextRun(runs, 1).finish(errAttempt)
	f.nextRun(runs, 2)
}

func TestLaneIsNotFreedByAStaleWorker(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := f.addAll(taskA.With(1).Lane("l"), taskA.With(2).Lane("l"))
	far, proxy := f.proxied()
	handler, runs := holding(t, taskA)
	cutOff := far.start(pgwork.WorkOptions{Lease: time.Second}, handler)
	stale := f.nextRun(runs, 1)
	proxy.Cut()
	f.start(rescuing, handler)
	fresh := f.nextRun(runs, 1)

	proxy.Restore()
	stale.finish(nil)
	cutOff.stop()
	f.requireBlocked(ids[1])
	fresh.finish(nil)
	f.nextRun(runs, 2)
}

func TestLaneNeverSkipsALockedHead(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := f.addAll(taskA.With(1).Lane("l"), taskA.With(2).Lane("l"), taskA.With(0).Lane("free"))
	tx := f.lockingJob(ids[0])
	runs := f.holdRuns(taskA)
	f.nextRun(runs, 0)
	require.Equal(t, pgwork.StateBlocked, f.job(ids[1]).State)
	require.NoError(t, tx.Rollback(f.ctx))
	f.nextRun(runs, 1).finish(nil)
	f.nextRun(runs, 2)
}

func TestLaneIgnoresAnOpenEnqueue(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	early, late := f.begin(), f.begin()
	overtaken := f.addIn(early, taskA.With(1).Lane("l"))
	f.addIn(late, taskA.With(3).Lane("l"))
	f.add(taskA.With(2).Lane("l"))
	second := f.nextRun(runs, 2)

	require.NoError(t, early.Commit(f.ctx))
	f.requireBlocked(overtaken)
	second.finish(nil)
	f.nextRun(runs, 1).finish(nil)
	f.awaitNoLeftovers()
	require.NoError(t, late.Commit(f.ctx))
	f.nextRun(runs, 3)
}

func TestLaneWithKeys(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	inLane := func(payload int) pgwork.Spec { return taskA.With(payload).Lane("l").Group("g") }
	f.addAll(inLane(1).Debounce("running"), inLane(0).Debounce("waiting"), inLane(0).Debounce("leaving"), inLane(3))
	first := f.nextRun(runs, 1)
	f.add(inLane(2).Debounce("waiting"))
	f.add(inLane(4).Debounce("running"))
	f.add(inLane(5))
	f.add(inLane(9).Debounce("leaving").Lane("other"))
	f.nextRun(runs, 9).finish(nil)
	first.finish(errAttempt)
	for payload := 2; payload <= 5; payload++ {
		f.nextRun(runs, payload).finish(nil)
	}
	f.awaitNoLeftovers()
}

func TestLanesLoseNoWakeUpAtTheirEnd(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	var done [4]chan bool
	for i := range done {
		done[i] = make(chan bool, 1)
	}
	for range 2 {
		f.start(neverPolling, taskA.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
			done[job.Payload] <- true
			return nil
		})).listening()
	}
	var producers sync.WaitGroup
	for lane := range done {
		producers.Go(func() { // each enqueue races with the end of the lane's last job
			for range 30 {
				if _, err := f.Enqueue(f.ctx, f.pool, taskA.With(lane).Lane(fmt.Sprint(lane))); err != nil {
					t.Error(err)
				}
				select {
				case <-done[lane]:
				case <-time.After(patience):
					t.Errorf("lane %d is stuck", lane)
					return
				}
			}
		})
	}
	producers.Wait()
}

func TestLanesAndGroupsLeaveNothingOnceEmpty(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	jobs := numbered(taskA, 5500) // more than one marker holds
	for i := range jobs {
		name := fmt.Sprint(i)
		jobs[i] = jobs[i].Lane(name).Group(name).Unique(name)
	}
	f.addAll(jobs...)
	require.Len(t, f.payloadsRun(pgwork.WorkOptions{Concurrency: 200}), len(jobs))
	for _, table := range queryOne[[]string](f, `select array_agg(tablename::text) from pg_tables
		where schemaname = 'pgwork' and tablename not in ('task', 'activity', 'audit')`) {
		require.Zero(t, queryOne[int](f, `select count(*) from pgwork.`+table), table)
	}
}
