package test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
)

func TestAfterRunsAChainInOrderWithoutPolling(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handlerA, ranA := recording(taskA)
	handlerB, ranB := recording(taskB)
	f.start(neverPolling, handlerA).listening()
	f.start(neverPolling, handlerB).listening()
	tx := f.begin()
	var previous []int64
	for i := range 30 {
		previous = []int64{f.addIn(tx, []pgwork.Task[int]{taskA, taskB}[i%2].With(i).After(previous...).Priority(-i))}
	}
	require.NoError(t, tx.Commit(f.ctx))
	for i := range 30 {
		require.Equal(t, i, receive(t, []<-chan *pgwork.Job[int]{ranA, ranB}[i%2]).Payload)
	}
	f.awaitNoLeftovers()
}

func TestAfterFansInAndOutBeyondOnePage(t *testing.T) {
	t.Parallel()
	const many = 10_500
	f := newFixture(t)
	middle := f.add(taskB.With(-1).After(f.addAll(repeated(taskA.With(0), many)...)...).Priority(-1))
	require.Equal(t, many, f.job(middle).Parents)
	f.addAll(repeated(taskA.With(1).After(middle).Priority(-2), many)...)
	order := f.payloadsRun(pgwork.WorkOptions{Concurrency: 50})
	require.Len(t, order, 2*many+1)
	require.Equal(t, -1, order[many])
	require.Empty(t, queryOne[string](f, leftoversQuery))
}

func TestAfterStaysBlockedUntilAFailedParentSucceeds(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	dead, canceled := f.add(taskA.With(1)), f.add(taskA.With(2).Delay(time.Hour))
	child := f.add(taskA.With(3).After(dead, canceled))
	require.False(t, f.erase(canceled), "a waiting parent")
	f.nextRun(runs, 1).finish(pgwork.Permanent(errAttempt))
	f.awaitState(dead, pgwork.StateDead)
	require.NoError(t, f.Cancel(f.ctx, f.pool, canceled))
	for i, parent := range []int64{dead, canceled} {
		f.requireBlocked(child)
		require.False(t, f.erase(parent))
		require.True(t, f.revive(parent))
		f.nextRun(runs, i+1).finish(nil)
		f.awaitState(parent, stateGone)
	}
	f.nextRun(runs, 3).finish(nil)
	f.awaitNoLeftovers()
}

func TestAfterLetsAParentGoOnceItsChildIsCanceled(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	parent := f.add(taskB.With(0).Unique("k"))
	child := f.add(taskA.With(0).After(parent))
	f.exec(`select pgwork.remove_job('k')`)
	require.Equal(t, pgwork.StateCanceled, f.job(parent).State, "removing it would count as a success")
	f.holdRuns(taskA)
	f.requireBlocked(child)
	require.NoError(t, f.Cancel(f.ctx, f.pool, child))
	require.True(t, f.erase(parent))
	f.awaitNoLeftovers()
}

func TestAfterFinishedCountsHowParentsEnded(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(keptTask)
	var parents []int64
	for _, err := range []error{nil, pgwork.Permanent(errAttempt), pgwork.Permanent(errAttempt), errAttempt} {
		parents = append(parents, f.add(keptTask.With(0)))
		f.nextRun(runs, 0).finish(err)
	}
	gone := f.add(taskA.With(0))
	require.True(t, f.erase(gone))
	child := f.add(keptTask.With(1).AfterFinished(parents...).After(gone))
	f.awaitState(parents[3], pgwork.StateScheduled)
	f.requireBlocked(child)
	require.NoError(t, f.Cancel(f.ctx, f.pool, parents[3]))
	run := f.nextRun(runs, 1)
	require.Equal(t, []int{5, 2, 1}, []int{run.Parents, run.ParentsDead, run.ParentsCanceled})
}

func TestAfterAParentThatEndsWhileTheChildIsUncommitted(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	parent := f.add(taskA.With(1))
	run := f.nextRun(runs, 1)
	tx := f.begin()
	f.addIn(tx, taskA.With(2).After(parent))
	run.finish(nil)
	f.awaitNoLeftovers()
	require.NoError(t, tx.Commit(f.ctx))
	f.nextRun(runs, 2).finish(nil)

	parent = f.add(taskA.With(0).Delay(time.Hour))
	tx = f.begin()
	require.NoError(t, f.Cancel(f.ctx, tx, parent))
	f.requireBlocked(f.add(taskA.With(3).AfterFinished(parent)))
	require.NoError(t, tx.Commit(f.ctx))
	f.nextRun(runs, 3)
}

func TestAfterRacingItsParentStrandsNoChild(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, ran := recording(taskA)
	f.start(neverPolling, handler).listening()
	f.start(neverPolling, handler).listening()
	for i := range 100 {
		f.add(taskA.With(i).After(f.add(taskA.With(i))))
	}
	f.awaitNoLeftovers()
	require.Len(t, ran, 200)
}

func TestAfterComesBackForALockedChild(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	parent := f.add(taskA.With(1))
	children := f.addAll(taskA.With(3).After(parent), taskA.With(2).After(parent))
	tx := f.lockingJob(children[0])
	runs := f.holdRuns(taskA)
	f.nextRun(runs, 1).finish(nil)
	f.nextRun(runs, 2)
	require.NoError(t, tx.Rollback(f.ctx))
	f.nextRun(runs, 3)
}

func TestAfterWithARunTimeOrALane(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	parent := f.add(taskA.With(2).Priority(1))
	later := f.add(taskA.With(0).After(parent).Delay(time.Hour))
	f.addAll(taskA.With(3).After(parent).Lane("l"), taskA.With(1).Lane("l"))
	require.Equal(t, []int{1, 2, 3}, f.payloadsRun(oneAtATime))
	require.Equal(t, pgwork.StateScheduled, f.job(later).State)
}

func TestAfterOnADebouncedJobAddsParents(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	parents := f.addAll(taskA.With(1), taskA.With(2).Priority(1))
	job := taskA.With(3).Debounce("k").Priority(-1)
	id := f.add(job.After(parents[1]))
	f.add(job.After(parents...))
	f.add(job)
	assert.Equal(t, 2, f.job(id).Parents)
	require.Equal(t, []int{1, 2, 3}, f.payloadsRun(oneAtATime))
}

func TestAfterTheJobThatItReplacesStillRuns(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.add(taskA.With(2).Debounce("k").After(f.add(taskA.With(1).Debounce("k"))))
	require.Contains(t, f.payloadsRun(oneAtATime), 2)
}

func TestAfterAJobThatWaitsForTheReplacedOneStillRuns(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	child := f.add(taskA.With(2).After(f.add(taskA.With(1).Debounce("k"))))
	f.add(taskA.With(3).Debounce("k").After(child))
	require.Subset(t, f.payloadsRun(oneAtATime), []int{2, 3})
}

func TestAfterASecondSuccessorClosesNoCycle(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	child := f.add(taskA.With(2).After(f.add(taskA.With(1).Debounce("k"))))
	tx := f.lockingJob(f.add(taskA.With(3).Debounce("k").After(child)))
	f.add(taskA.With(4).Debounce("k"))
	require.NoError(t, tx.Rollback(f.ctx))
	require.Subset(t, f.payloadsRun(oneAtATime), []int{2, 4})
}

func TestAfterEachOtherInOneBatchClosesNoCycle(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := f.addAll(taskA.With(1).Debounce("x"), taskA.With(2).Debounce("y"))
	f.addAll(taskA.With(3).Debounce("x").After(ids[1]), taskA.With(4).Debounce("y").After(ids[0]))
	require.Subset(t, f.payloadsRun(oneAtATime), []int{3, 4})
}

func TestAfterHoldsWhenALockedJobIsReplaced(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	parent := f.add(taskA.With(1).Priority(1))
	tx := f.lockingJob(f.add(taskA.With(0).Debounce("k").After(parent)))
	f.add(taskA.With(2).Debounce("k"))
	require.NoError(t, tx.Rollback(f.ctx))
	order := f.payloadsRun(oneAtATime)
	require.Equal(t, []int{1, 2}, []int{order[0], order[len(order)-1]})
}

func TestAfterFollowsTheSuccessorThatTakesOver(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	child := f.add(taskA.With(3).After(f.add(taskA.With(1).Debounce("k"))))
	first := f.nextRun(runs, 1)
	f.add(taskA.With(2).Debounce("k"))
	first.finish(errAttempt)
	second := f.nextRun(runs, 2)
	f.requireBlocked(child)
	second.finish(nil)
	f.nextRun(runs, 3).finish(nil)
	f.awaitNoLeftovers()
}

func TestAfterAReplacedParentWaitsForItsSuccessor(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	f.add(taskA.With(1).Debounce("k"))
	first := f.nextRun(runs, 1)
	f.add(taskA.With(2).Debounce("k"))
	first.finish(errAttempt)
	second := f.nextRun(runs, 2)
	after, afterFinished := f.add(taskA.With(3).After(first.ID)), f.add(taskA.With(3).AfterFinished(first.ID))
	f.requireBlocked(after, afterFinished)
	second.finish(nil)
	f.nextRun(runs, 3).finish(nil)
	f.nextRun(runs, 3).finish(nil)
	f.awaitNoLeftovers()
	require.False(t, f.revive(first.ID), "its successor has done its work")
}

func TestAfterATakeoverDoesNotWaitForALockedChild(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	f.add(taskB.With(0).Unique("child").After(f.add(taskA.With(1).Debounce("k"))))
	first := f.nextRun(runs, 1)
	f.add(taskA.With(2).Debounce("k").Delay(time.Hour))
	_, err := f.begin().Exec(f.ctx, `select pgwork.remove_job('child')`)
	require.NoError(t, err)
	first.finish(pgwork.Snooze(time.Hour))
	f.awaitSQL(`select state <> 'running' from pgwork.jobs where id = $1`, first.ID)
}

func TestAfterRefusesABadID(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, job := range []pgwork.Spec{taskA.With(0).After(1, 0), taskA.With(0).AfterFinished(-1)} {
		_, err := f.Enqueue(f.ctx, f.pool, job)
		require.ErrorIs(t, err, pgwork.ErrInvalid)
	}
}

func TestThenEnqueuesOnlyOnSuccess(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	completing := func(end func(pgx.Tx, context.Context) error, returned error) func(*heldRun[int]) error {
		return func(run *heldRun[int]) error {
			tx := f.begin()
			require.NoError(t, run.Complete(f.ctx, tx))
			require.NoError(t, end(tx, f.ctx))
			return returned
		}
	}
	for name, c := range map[string]struct {
		end     func(*heldRun[int]) error
		state   pgwork.State
		follows int
	}{
		"success": {func(*heldRun[int]) error { return nil }, stateGone, 2},
		"failure": {func(*heldRun[int]) error { return errAttempt }, pgwork.StateDead, 0},
		"snooze":  {func(*heldRun[int]) error { return pgwork.Snooze(time.Hour) }, pgwork.StateScheduled, 0},
		"cancel":  {func(r *heldRun[int]) error { return f.Cancel(f.ctx, f.pool, r.ID) }, pgwork.StateCanceled, 0},
		"bad spec": {func(r *heldRun[int]) error {
			r.Then(taskB.With(0).Lane(""))
			return nil
		}, pgwork.StateDead, 0},
		"commit":             {completing(pgx.Tx.Commit, nil), stateGone, 2},
		"commit, then error": {completing(pgx.Tx.Commit, errAttempt), stateGone, 2},
		"rollback":           {completing(pgx.Tx.Rollback, nil), pgwork.StateDead, 0},
	} {
		id := f.add(taskA.With(0).MaxAttempts(1))
		run := f.nextRun(runs, 0)
		run.Then(taskB.With(1).Group(name))
		run.Then(taskB.With(2).Group(name).Lane("l"))
		run.finish(c.end(run))
		f.awaitState(id, c.state)
		f.awaitSQL(`select not exists (select from pgwork.lease)`)
		assert.Equal(t, c.follows, queryOne[int](f, `select count(*) from pgwork.jobs where group_name = $1`, name), name)
	}
}

func TestThenOutlastsAStatementTimeout(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(taskA.With(0))
	f.exec(`create function slowly() returns trigger language plpgsql as 'begin perform pg_sleep(2.5); return null; end';
		create trigger slowly after insert on pgwork.job execute function slowly()`)
	hasty := openFixture(t, f.url, pgwork.Options{}, func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams["statement_timeout"] = "2s" })
	hasty.start(pgwork.WorkOptions{}, taskA.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		job.Then(taskB.With(1))
		return nil
	}))
	f.awaitState(id, stateGone)
	require.Equal(t, 1, f.jobsInView())
}

func TestThenCanReuseTheJobsOwnKey(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.add(taskA.With(0).Unique("k").Lane("l"))
	var ran atomic.Int64
	f.start(neverPolling, taskA.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		if ran.Add(1); job.Payload < 5 {
			job.Then(taskA.With(job.Payload + 1).Unique("k").Lane("l"))
		}
		if job.Payload%2 == 0 {
			return nil
		}
		return pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error { return job.Complete(ctx, tx) })
	}))
	f.awaitNoLeftovers()
	require.EqualValues(t, 6, ran.Load())
}

func TestThenWaitsForALockedKeyAlone(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	tx := f.begin()
	f.addIn(tx, taskA.With(0).Debounce("k"))
	f.add(taskA.With(1))
	run := f.nextRun(runs, 1)
	run.Then(taskA.With(3).Debounce("k"))
	run.finish(nil)
	other := f.add(taskA.With(2))
	f.nextRun(runs, 2).finish(nil)
	f.awaitState(other, stateGone)
	require.NoError(t, tx.Rollback(f.ctx))
	f.nextRun(runs, 3).finish(nil)
	f.awaitNoLeftovers()
}

func TestWaitReturnsEachEnding(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	run := func(_ context.Context, job *pgwork.Job[int]) error {
		assert.ErrorIs(t, job.SetResult(func() {}), pgwork.ErrInvalid)
		assert.NoError(t, job.SetResult(map[string]any{"n": int64(1)<<62 + 1, "s": "\x00"}))
		if job.Payload == 1 {
			return pgwork.Permanent(errAttempt)
		}
		return nil
	}
	ids := f.addAll(keptTask.With(0), keptTask.With(1), keptTask.With(0).Delay(time.Hour), taskA.With(0))
	short, cancel := context.WithTimeout(f.ctx, 20*time.Millisecond)
	defer cancel()
	_, err := f.Wait(short, ids[0])
	require.ErrorIs(t, err, context.DeadlineExceeded)

	f.start(neverPolling, keptTask.Handler(run), succeeding(taskA))
	require.NoError(t, f.Cancel(f.ctx, f.pool, ids[2]))
	for i, want := range []string{`succeeded {"n":4611686018427387905,"s":"\u0000"}`, "dead ", "canceled "} {
		job, err := f.Wait(f.ctx, ids[i])
		require.NoError(t, err)
		require.Equal(t, want, fmt.Sprintf("%s %s", job.State, job.Result))
	}
	_, err = f.Wait(f.ctx, ids[3])
	require.ErrorIs(t, err, pgwork.ErrNotFound)
}

type queryTally struct{ queries atomic.Int64 }

func (q *queryTally) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	q.queries.Add(1)
	return ctx
}

func (*queryTally) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData) {}

func TestWaitersShareTheirQueries(t *testing.T) {
	t.Parallel()
	const jobs, waitersEach = 1000, 2
	f := newFixture(t)
	var tally queryTally
	client := openFixture(t, f.url, pgwork.Options{}, func(c *pgxpool.Config) { c.ConnConfig.Tracer = &tally })
	var waiters errgroup.Group
	for i, id := range f.addAll(numbered(keptTask, jobs)...) {
		for range waitersEach {
			waiters.Go(func() error {
				job, err := client.Wait(f.ctx, id)
				if err == nil && string(job.Result) != fmt.Sprint(2*i) {
					return fmt.Errorf("job %d has result %s", i, job.Result)
				}
				return err
			})
		}
	}
	f.drain(pgwork.WorkOptions{}, keptTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error { return job.SetResult(2 * job.Payload) }))
	require.NoError(t, waiters.Wait())
	assert.Less(t, tally.queries.Load(), int64(jobs/2))
	assert.LessOrEqual(t, client.pool.Stat().NewConnsCount(), int64(2))
}

var steppingWorker = registerChild("stepping worker", func(ctx context.Context, q *pgwork.Queue, args []string) error {
	stallAt := args[0]
	return q.Work(ctx, &pgwork.WorkOptions{Lease: time.Second}, taskA.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		var results []string
		for _, name := range []string{"reserve", "charge", "ship"} {
			result, err := pgwork.Step(ctx, job, name, func(context.Context) (string, error) {
				if fmt.Println(name); name == stallAt {
					select {}
				}
				return name + " by " + args[1], nil
			})
			if err != nil {
				return err
			}
			results = append(results, result)
		}
		fmt.Println(results)
		return nil
	}))
})

func TestStepSurvivesSIGKILL(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.add(taskA.With(0).MaxAttempts(1))
	first := f.spawn(steppingWorker, "charge", "first")
	require.Equal(t, []string{"reserve", "charge"}, []string{first.line(), first.line()})
	first.kill()
	second := f.spawn(steppingWorker, "", "second")
	require.Equal(t, []string{"charge", "ship", "[reserve by first charge by second ship by second]"},
		[]string{second.line(), second.line(), second.line()})
	f.awaitNoLeftovers()
}

// stepOf runs a step that would yield value, and returns what it does yield.
func (f *fixture) stepOf(run *heldRun[int], name string, value int) int {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(run.ctx, patience)
	defer cancel()
	result, err := pgwork.Step(ctx, run.Job, name, func(context.Context) (int, error) { return value, nil })
	require.NoError(f.t, err)
	return result
}

func TestStepIsStoredUntilItsJobIsGoneOrReplaced(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(keptTask)
	id := f.add(keptTask.With(1).Debounce("k"))
	run := f.nextRun(runs, 1)
	_, err := pgwork.Step(run.ctx, run.Job, "s", func(context.Context) (int, error) { return 9, errAttempt })
	require.ErrorIs(t, err, errAttempt)
	require.Equal(t, []int{1, 1}, []int{f.stepOf(run, "s", 1), f.stepOf(run, "s", 2)})
	run.finish(pgwork.Permanent(errAttempt))
	f.awaitState(id, pgwork.StateDead)

	require.True(t, f.revive(id))
	run = f.nextRun(runs, 1)
	require.Equal(t, 1, f.stepOf(run, "s", 3))
	_, err = pgwork.Step(run.ctx, run.Job, "s", func(context.Context) (string, error) { return "", nil })
	require.ErrorContains(t, err, `step "s" doesn't decode`)
	for _, name := range badNames {
		_, err = pgwork.Step(run.ctx, run.Job, name, func(context.Context) (int, error) { return 0, errors.New("ran") })
		require.ErrorIs(t, err, pgwork.ErrInvalid)
	}
	run.finish(errAttempt)
	f.awaitState(id, pgwork.StateScheduled)

	require.Equal(t, id, f.add(keptTask.With(2).Debounce("k")))
	run = f.nextRun(runs, 2)
	require.Equal(t, 4, f.stepOf(run, "s", 4), "a new payload starts afresh")
	run.finish(nil)
	f.awaitState(id, pgwork.StateSucceeded)
	require.True(t, f.erase(id))
	f.awaitNoLeftovers()
}

func TestStepDoesNotCollideWithComplete(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	f.add(taskA.With(0))
	run := f.nextRun(runs, 0)
	tx := f.begin()
	require.NoError(t, run.Complete(f.ctx, tx))
	require.Equal(t, 1, f.stepOf(run, "s", 1))
	require.NoError(t, tx.Commit(f.ctx))
	run.finish(nil)
	f.awaitNoLeftovers()
}

func TestStepOfALostClaimIsNotStored(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.add(taskA.With(0))
	far, proxy := f.proxied()
	handler, runs := holding(t, taskA)
	far.start(pgwork.WorkOptions{Lease: time.Second}, handler)
	stale := f.nextRun(runs, 0)
	proxy.Cut()
	f.start(rescuing, handler)
	fresh := f.nextRun(runs, 0)
	proxy.Restore()
	_, err := pgwork.Step(f.ctx, stale.Job, "s", func(context.Context) (int, error) { return 1, nil })
	require.ErrorIs(t, err, pgwork.ErrClaimLost)
	require.Equal(t, 2, f.stepOf(fresh, "s", 2))
}
