package test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
)

// keyModes are the ways to give a job a key in Go.
var keyModes = map[string]func(pgwork.Spec, string) pgwork.Spec{
	"Unique":    pgwork.Spec.Unique,
	"UniqueFor": func(s pgwork.Spec, key string) pgwork.Spec { return s.UniqueFor(key, time.Hour) },
	"Debounce":  pgwork.Spec.Debounce,
	"Throttle":  pgwork.Spec.Throttle,
}

// This is the table in docs/keys-lanes-limits.md.
func TestKeyModesAgainstEachState(t *testing.T) {
	t.Parallel()
	const (
		ignored   = "ignored"
		replaced  = "replaced"
		keepsTime = "replaced, keeping its time"
		successor = "successor"
		added     = "added"
	)
	f := newFixture(t)
	handler, runs := holding(t, keptTask)
	f.start(pgwork.WorkOptions{Concurrency: 20}, handler)
	ending := func(err error, state pgwork.State) func(pgwork.Spec) int64 {
		return func(s pgwork.Spec) int64 {
			id := f.add(s)
			receive(t, runs).finish(err)
			return f.awaitState(id, state).ID
		}
	}
	running := func(s pgwork.Spec) int64 {
		f.add(s)
		return receive(t, runs).ID
	}
	canceled := func(arrange func(pgwork.Spec) int64) func(pgwork.Spec) int64 {
		return func(s pgwork.Spec) int64 {
			id := arrange(s)
			require.NoError(t, f.Cancel(f.ctx, f.pool, id))
			return id
		}
	}
	scheduled := func(s pgwork.Spec) int64 { return f.add(s.Delay(time.Hour)) }
	inStuckLane := func(s pgwork.Spec) int64 { return f.add(s.Lane("stuck")) }
	unworked := f.add(taskA.With(0).Lane("stuck"))

	for _, row := range []struct {
		state                      string
		task                       pgwork.Task[int]
		arrange                    func(pgwork.Spec) int64
		unique, debounce, throttle string
	}{
		{"ready", taskA, f.add, ignored, replaced, keepsTime},
		{"scheduled", keptTask, scheduled, ignored, replaced, keepsTime},
		{"blocked by its lane", keptTask, inStuckLane, ignored, replaced, keepsTime},
		{"blocked by a parent", keptTask, func(s pgwork.Spec) int64 { return f.add(s.After(unworked)) }, ignored, replaced, keepsTime},
		{"snoozed", keptTask, ending(pgwork.Snooze(time.Hour), pgwork.StateScheduled), ignored, replaced, keepsTime},
		{"backing off", keptTask, ending(errAttempt, pgwork.StateScheduled), ignored, replaced, replaced},
		{"running", keptTask, running, ignored, successor, successor},
		{"canceled as it runs", keptTask, canceled(running), successor, successor, successor},
		{"succeeded", keptTask, ending(nil, pgwork.StateSucceeded), added, added, added},
		{"dead", keptTask, ending(pgwork.Permanent(errAttempt), pgwork.StateDead), added, added, added},
		{"canceled", keptTask, canceled(scheduled), added, added, added},
	} {
		for mode, want := range map[string]string{
			"Unique": row.unique, "UniqueFor": ignored, "Debounce": row.debounce, "Throttle": row.throttle,
			"unsafe_dedupe": row.unique, "replace": row.debounce, "preserve_run_at": row.throttle,
		} {
			key, later := row.state+": "+mode, time.Now().Add(24*time.Hour).Truncate(time.Second)
			keyed, inGo := keyModes[mode]
			if !inGo {
				keyed = pgwork.Spec.Unique
			}
			before := f.job(row.arrange(keyed(row.task.With(1), key)))
			var after *pgwork.JobInfo
			if inGo {
				receipt, err := f.Enqueue(f.ctx, f.pool, keyed(row.task.With(2).At(later).Lane("stuck"), key))
				require.NoError(t, err)
				assert.Equal(t, receipt.ID == before.ID, receipt.Existing, key)
				after = f.job(receipt.ID)
			} else {
				after = f.job(queryOne[int64](f, `select pgwork.add_job($1, '2', 'stuck', $2, job_key => $3, job_key_mode => $4)`,
					row.task.Name, later, key, mode))
			}

			got := fmt.Sprintf("%+v", after)
			switch same, renewed := after.ID == before.ID, string(after.RawPayload) == "2" && after.Attempt == 0; {
			case same && string(after.RawPayload) == "1" && after.RunAt.Equal(before.RunAt):
				got = ignored
			case same && renewed && after.RunAt.Equal(later):
				got = replaced
			case same && renewed && after.RunAt.Equal(before.RunAt):
				got = keepsTime
			case renewed && after.State == pgwork.StateBlocked:
				got = successor
			case renewed && after.State == pgwork.StateScheduled:
				got = added
			}
			assert.Equal(t, want, got, key)
		}
	}
}

func TestKeyBelongsToItsTask(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(taskA.With(1).Debounce("k"), taskB.With(2).Debounce("k"), taskA.With(3).Debounce("K"))
	require.Equal(t, []int{1, 2, 3}, f.payloadsRun(oneAtATime))
}

func TestKeyUniqueForEndsWithItsWindow(t *testing.T) {
	t.Parallel()
	const window = 300 * time.Millisecond
	f := newFixture(t)
	handler, ran := recording(taskA)
	f.start(neverPolling, handler)
	job := taskA.With(1).UniqueFor("k", window)
	id := f.add(job)
	first := receive(t, ran)
	eventually(t, "a repeat is taken", func() bool { return f.add(job) != id })
	require.GreaterOrEqual(t, receive(t, ran).CreatedAt.Sub(first.CreatedAt), window)
	f.awaitNoLeftovers()
}

func TestKeyReplacementTakesTheNewSettings(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(taskA.With(1).Debounce("k").Priority(5).Lane("old").Group("old").Meta("old", "1").MaxAttempts(2).Delay(time.Hour))
	require.Equal(t, id, f.add(taskA.With(2).Debounce("k").Priority(-1).Lane("new").Group("new").Meta("new", "1")))
	job := f.job(id)
	assert.Equal(t, []any{-1, "new", "new", map[string]string{"new": "1"}, 25}, []any{job.Priority, job.Lane, job.Group, job.Meta, job.MaxAttempts})
	require.Equal(t, []int{2}, f.payloadsRun(oneAtATime))
}

func TestKeyRunningJobHasOneSuccessor(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		err  error
		ends pgwork.State
	}{
		"succeeds": {nil, stateGone},
		"fails":    {errAttempt, pgwork.StateCanceled},
		"snoozes":  {pgwork.Snooze(time.Hour), pgwork.StateCanceled},
		"dies":     {pgwork.Permanent(errAttempt), pgwork.StateDead},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			runs := f.holdRuns(taskA)
			f.add(taskA.With(1).Debounce("k"))
			first := f.nextRun(runs, 1)
			second := f.add(taskA.With(2).Debounce("k"))
			require.Equal(t, []int64{second, second}, f.addAll(taskA.With(3).Throttle("k"), taskA.With(4).Unique("k")))
			f.requireBlocked(second)

			first.finish(c.err)
			f.nextRun(runs, 3).finish(nil)
			f.awaitState(first.ID, c.ends)
			f.awaitNoLeftovers()
			require.Empty(t, runs)
		})
	}
}

func TestKeySuccessorTakesOverFromAKilledWorker(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.add(taskA.With(1).Debounce("k"))
	child := f.stallInChild(1)
	f.add(taskA.With(2).Debounce("k"))
	child.kill()
	handler, ran := recording(taskA)
	f.start(rescuing, handler)
	require.Equal(t, 2, receive(t, ran).Payload)
	f.awaitNoLeftovers()
	require.Empty(t, ran)
}

func TestKeySuccessorTakesOverFromAJobGivenBack(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.add(taskA.With(1).Debounce("k"))
	started := make(chan bool, 1)
	w := f.start(oneAtATime, taskA.Handler(func(ctx context.Context, _ *pgwork.Job[int]) error {
		started <- true
		<-ctx.Done()
		return ctx.Err()
	}))
	receive(t, started)
	f.add(taskA.With(2).Debounce("k"))
	w.stop()
	require.Equal(t, []int{2}, f.payloadsRun(oneAtATime))
}

func TestKeyAppendsArraysFromSQL(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	list := pgwork.Task[[]int]{Name: "list", Backoff: noBackoff}
	addJob := func(payload string) int64 {
		return queryOne[int64](f, `select pgwork.add_job('list', $1::text::json, job_key => 'k')`, payload)
	}
	for _, c := range [][2]string{
		{`{"a":1}`, `{"a":1}`}, {`[]`, `[]`}, {" [1]\n", `[1]`}, {`[ ]`, `[1]`}, {`[2, "]"]`, `[1,2,"]"]`}, {`7`, `7`}, {`[1]`, `[1]`},
	} {
		require.JSONEq(t, c[1], string(f.job(addJob(c[0])).RawPayload), "after %s", c[0])
	}
	require.JSONEq(t, `[0]`, string(f.job(f.add(list.With([]int{0}).Debounce("k"))).RawPayload), "Go replaces")
	f.exec(`select pgwork.add_jobs(array(select ('list', json_build_array(n), null, null, null, 'k', null, null)::pgwork.job_spec
		from generate_series(1, 2) n))`)

	handler, runs := holding(t, list)
	f.start(neverPolling, handler)
	first := receive(t, runs)
	require.Equal(t, []int{0, 1, 2}, first.Payload)
	addJob(`[3]`)
	addJob(`[4]`)
	first.finish(errAttempt)
	second := receive(t, runs)
	require.Equal(t, []int{0, 1, 2, 3, 4}, second.Payload, "a failed job's items are handed on")
	addJob(`[5]`)
	second.finish(nil)
	require.Equal(t, []int{5}, receive(t, runs).Payload)
}

func TestKeyTwiceInABatchActsAsTwoCalls(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	later := time.Now().Add(time.Hour)
	modes := []string{"Unique", "UniqueFor", "Debounce", "Throttle"}
	for n := range 64 {
		sequence := []string{modes[n%4], modes[n/4%4], modes[n/16]}
		outcome := func(split int) (existing []bool, payload string, runAt int64) {
			var jobs []pgwork.Spec
			for i, mode := range sequence {
				jobs = append(jobs, keyModes[mode](taskA.With(i).At(later.Add(time.Duration(i)*time.Minute)), fmt.Sprint(n, "/", split)))
			}
			var job *pgwork.JobInfo
			for batch := range slices.Chunk(jobs, split) {
				receipts, err := f.EnqueueMany(f.ctx, f.pool, batch)
				require.NoError(t, err)
				for _, r := range receipts {
					existing = append(existing, r.Existing)
				}
				job = f.job(receipts[len(receipts)-1].ID)
			}
			return existing, string(job.RawPayload), job.RunAt.Unix()
		}
		require.Equal(t, fmt.Sprintln(outcome(1)), fmt.Sprintln(outcome(3)), sequence)
	}
	require.Equal(t, 128, f.jobsInView())
}

func TestKeyTwiceInABatchJoinsItsLaneAsTwoCallsWould(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(taskA.With(0).Debounce("k").Lane("other"), taskA.With(1).Lane("l"), taskA.With(2).Debounce("k").Lane("l"))
	require.Equal(t, []int{1, 2}, f.payloadsRun(oneAtATime))
}

func TestKeyAddJobsCanPreserveRunAt(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	before := f.job(f.add(taskA.With(1).Unique("k").Delay(time.Hour)))
	after := f.job(queryOne[int64](f, `select pgwork.add_jobs(array[('a', '2', null, null, null, 'k', null, null)::pgwork.job_spec], true)`))
	require.Equal(t, []any{before.ID, before.RunAt, "2"}, []any{after.ID, after.RunAt, string(after.RawPayload)})
}

func TestKeyRollbackChangesNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.add(taskA.With(1).Debounce("k"))
	tx := f.begin()
	f.addIn(tx, taskA.With(2).Debounce("k"))
	f.addIn(tx, taskA.With(3).UniqueFor("once", time.Hour))
	require.NoError(t, tx.Rollback(f.ctx))
	f.add(taskA.With(4).UniqueFor("once", time.Hour))
	require.Equal(t, []int{1, 4}, f.payloadsRun(oneAtATime))
}

func TestKeyCancelEndsTheJobAndItsSuccessor(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	f.add(taskA.With(1).Debounce("k"))
	first := f.nextRun(runs, 1)
	second, other := f.add(taskA.With(2).Debounce("k")), f.add(taskB.With(0).Unique("k"))

	require.NoError(t, f.CancelKey(f.ctx, f.pool, "a", "k"))
	receive(t, first.ctx.Done())
	require.Equal(t, pgwork.StateCanceled, f.job(second).State)
	require.Equal(t, pgwork.StateReady, f.job(other).State)
	require.ErrorIs(t, f.CancelKey(f.ctx, f.pool, "a", "k"), pgwork.ErrNotFound)

	f.requireBlocked(f.add(taskA.With(3).Unique("k")))
	first.finish(first.ctx.Err())
	f.nextRun(runs, 3)
}

func TestKeyRemoveJob(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	remove := func(arguments string) int64 {
		return queryOne[int64](f, `select coalesce(pgwork.remove_job(`+arguments+`), 0)`)
	}
	ids := f.addAll(taskA.With(1).Unique("k"), taskB.With(2).Unique("k"), keptTask.With(3).Unique("k"))
	require.Equal(t, ids[0], remove(`'k', 'a'`))
	require.Equal(t, 2, f.jobsInView())
	require.Equal(t, ids[2], remove(`'k'`))
	require.Zero(t, f.jobsInView())
	require.Zero(t, remove(`'k'`))

	runs := f.holdRuns(taskA)
	id := f.add(taskA.With(4).Unique("k"))
	run := f.nextRun(runs, 4)
	require.Equal(t, id, remove(`'k'`))
	run.finish(errAttempt)
	f.awaitState(id, pgwork.StateDead)

	id = f.add(taskA.With(5).Unique("k"))
	run = f.nextRun(runs, 5)
	require.Equal(t, id, remove(`'k'`))
	run.finish(pgwork.Snooze(0))
	f.awaitState(id, pgwork.StateCanceled)
	f.awaitNoLeftovers()
}

func TestKeyBadInputStoresNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tx := f.begin()
	bad := []pgwork.Spec{taskA.With(0).UniqueFor("k", 0), taskA.With(0).UniqueFor("k", -time.Second)}
	for _, name := range badNames {
		for _, keyed := range keyModes {
			bad = append(bad, keyed(taskA.With(0), name))
		}
		bad = append(bad, taskA.With(0).Lane(name), taskA.With(0).Group(name))
		require.ErrorIs(t, f.CancelKey(f.ctx, tx, "a", name), pgwork.ErrInvalid)
		require.ErrorIs(t, f.CancelKey(f.ctx, tx, name, "k"), pgwork.ErrInvalid)
	}
	for _, job := range bad {
		_, err := f.EnqueueMany(f.ctx, tx, []pgwork.Spec{taskA.With(0), job})
		require.ErrorIs(t, err, pgwork.ErrInvalid)
	}
	require.NoError(t, tx.Commit(f.ctx))
	for arguments, cause := range map[string]string{
		`job_key => ''`: "1_to_512_bytes", `job_key => repeat('x', 513)`: "1_to_512_bytes",
		`queue_name => ''`: "1_to_512_bytes", `queue_name => repeat('x', 513)`: "1_to_512_bytes",
		`job_key => 'k', job_key_mode => 'merge'`: "job_key_mode is 'merge'",
	} {
		_, err := f.pool.Exec(f.ctx, `select pgwork.add_job('a', `+arguments+`)`)
		require.ErrorContains(t, err, cause)
	}
	require.Empty(t, queryOne[string](f, leftoversQuery))
}

func TestKeyEnqueueAndCompleteDoNotWaitForEachOther(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	f.add(taskA.With(1).Debounce("k"))
	run := f.nextRun(runs, 1)
	ctx, cancel := context.WithTimeout(f.ctx, patience)
	defer cancel()

	producer, completer := f.begin(), f.begin()
	f.addIn(producer, taskA.With(2).Debounce("k"))
	require.NoError(t, run.Complete(ctx, completer))
	_, err := f.Enqueue(ctx, producer, taskA.With(3).Debounce("k"))
	require.NoError(t, err)
	require.NoError(t, completer.Commit(ctx))
	run.finish(nil)
	f.awaitState(run.ID, stateGone)
	require.NoError(t, producer.Commit(ctx))
	f.nextRun(runs, 3).finish(nil)
	f.awaitNoLeftovers()
}

func TestKeyWorkersCauseNoSerializationFailure(t *testing.T) {
	t.Parallel()
	for _, level := range []string{"repeatable read", "serializable"} {
		t.Run(level, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.add(taskA.With(1).Debounce("k"))
			snapshot := func() pgx.Tx {
				tx := f.begin()
				_, err := tx.Exec(f.ctx, "set transaction isolation level "+level+"; select 1")
				require.NoError(t, err)
				return tx
			}
			beforeClaim := snapshot()
			runs := f.holdRuns(taskA)
			first := f.nextRun(runs, 1)
			f.addIn(beforeClaim, taskA.With(2).Debounce("k"))
			require.NoError(t, beforeClaim.Commit(f.ctx))
			first.finish(nil)
			second := f.nextRun(runs, 2)

			beforeCleanUp := snapshot()
			second.finish(nil)
			f.awaitNoLeftovers()
			// The snapshot still shows the key and the job that are gone, beside those added now.
			third := f.addIn(beforeCleanUp, taskA.With(0).Debounce("k"))
			require.Equal(t, third, f.addIn(beforeCleanUp, taskA.With(0).Unique("k")))
			require.Equal(t, third, f.addIn(beforeCleanUp, taskA.With(3).Debounce("k")))
			require.NoError(t, beforeCleanUp.Commit(f.ctx))
			f.nextRun(runs, 3)
		})
	}
}

func TestKeyRevivalYieldsToTheNewHolder(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	old := f.add(taskA.With(1).Unique("k"))
	require.NoError(t, f.Cancel(f.ctx, f.pool, old))
	f.add(taskA.With(2).Unique("k"))
	require.False(t, f.revive(old))
	require.Equal(t, []int{2}, f.payloadsRun(oneAtATime))
	require.True(t, f.revive(old))
	require.Equal(t, old, f.add(taskA.With(3).Unique("k")))
	require.Equal(t, []int{1}, f.payloadsRun(oneAtATime))
}

func TestKeyBatchesInOppositeOrderDoNotDeadlock(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	forward := numbered(taskA, 100)
	for i := range forward {
		forward[i] = forward[i].Debounce(fmt.Sprint(i))
	}
	backward := slices.Clone(forward)
	slices.Reverse(backward)
	for range 8 {
		f.start(pgwork.WorkOptions{Lease: time.Second}, taskA.Handler(func(context.Context, *pgwork.Job[int]) error { return nil }))
	}
	var producers errgroup.Group
	for _, batch := range [][]pgwork.Spec{forward, backward} {
		producers.Go(func() (err error) {
			for i := 0; i < 10 && err == nil; i++ {
				_, err = f.EnqueueMany(f.ctx, f.pool, batch)
			}
			return err
		})
	}
	require.NoError(t, producers.Wait())
	f.awaitNoLeftovers()
	require.NotContains(t, f.logs.String(), "40P01")
}

func TestKeyDebounceUnderLoadRunsEachLastPayload(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	var lastRun sync.Map
	overlap := newCrowd()
	for range 2 {
		f.start(pgwork.WorkOptions{Concurrency: 5}, taskA.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
			overlap.stay(job.Key, 2*time.Millisecond)
			lastRun.Store(job.Key, job.Payload)
			return nil
		}))
	}
	var lastSent [10]int
	var producers errgroup.Group
	for p := range 4 {
		producers.Go(func() error {
			for i := range 100 {
				key, payload := (i+p)%10, 1000*p+i
				if err := pgx.BeginFunc(f.ctx, f.pool, func(tx pgx.Tx) error {
					receipt, err := f.Enqueue(f.ctx, tx, taskA.With(payload).Debounce(fmt.Sprint(key)))
					assert.Positive(t, receipt.ID)
					overlap.mu.Lock()
					defer overlap.mu.Unlock()
					lastSent[key] = payload // the key's lock makes this the order of the commits
					return err
				}); err != nil {
					return err
				}
			}
			return nil
		})
	}
	require.NoError(t, producers.Wait())
	f.awaitNoLeftovers()
	for key, want := range lastSent {
		got, _ := lastRun.Load(fmt.Sprint(key))
		assert.Equal(t, want, got)
		assert.Equal(t, 1, overlap.most(fmt.Sprint(key)))
	}
}
