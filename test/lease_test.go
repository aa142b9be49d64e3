package test

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// Promise 4: leases. Promise 5: a crash spends no attempt.

var (
	// shortLease is for workers that are meant to lose it.
	shortLease = pgwork.WorkOptions{Lease: time.Second}
	// steadyLease is short too, but a loaded machine still renews it in time.
	steadyLease = pgwork.WorkOptions{Lease: 2500 * time.Millisecond}
)

// awaitClock waits for d to pass on the database's clock.
func (f *fixture) awaitClock(d time.Duration) {
	f.t.Helper()
	f.exec(`select pg_sleep_for($1)`, d)
}

// hangingChild prints "started" for each job, and fails it once its context has ended.
var hangingChild = registerChild("hanging", func(ctx context.Context, q *pgwork.Queue, _ []string) error {
	return q.Work(ctx, &shortLease, auditTask.Handler(func(ctx context.Context, _ *pgwork.Job[int]) error {
		fmt.Println("started")
		<-ctx.Done()
		fmt.Println(context.Cause(ctx))
		return pgwork.Permanent(errBoom)
	}))
})

func TestKilledWorkersJobRunsAgainWithoutSpendingAnAttempt(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(auditTask.With(0).MaxAttempts(1))
	child := f.spawn(hangingChild)
	child.line()
	child.kill()
	expiry := queryOne[time.Time](f, `select expires_at from pgwork.lease`)
	assert.LessOrEqual(t, expiry.Sub(f.dbNow()), shortLease.Lease)

	// Any worker frees it, even one that can't run it.
	f.start(shortLease, succeeding(plainTask))
	f.awaitState(id, pgwork.StateReady)
	assert.True(t, f.dbNow().After(expiry), "freed before its lease expired")
	f.drain(pgwork.WorkOptions{}, succeeding(auditTask))
	info := f.job(id)
	assert.Equal(t, []any{pgwork.StateSucceeded, 1, ""}, []any{info.State, info.Attempt, info.LastError})
}

func TestLiveWorkerKeepsAJobForManyLeases(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, plainTask)
	f.start(steadyLease, handler)
	f.start(steadyLease, handler)
	id := f.add(plainTask.With(0))
	run := receive(t, runs)
	const version = `select ctid::text from pgwork.job`
	claimed := queryOne[string](f, version)

	f.awaitClock(3 * steadyLease.Lease)
	require.NoError(t, context.Cause(run.ctx))
	assert.Equal(t, claimed, queryOne[string](f, version), "renewal touches no job")
	run.finish(nil)
	f.awaitState(id, stateGone)
	assert.Empty(t, runs)
}

func TestCutOffWorkerCancelsItsHandlerBeforeAnotherStarts(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	far, proxy := f.proxied()
	handler, runs := holding(t, plainTask)
	far.start(shortLease, handler)
	f.add(plainTask.With(0))
	first := receive(t, runs)

	causeAtStart := make(chan error, 1)
	f.start(shortLease, plainTask.Handler(func(context.Context, *pgwork.Job[int]) error {
		causeAtStart <- context.Cause(first.ctx)
		return nil
	})).listening()
	proxy.Blackhole()
	assert.ErrorIs(t, receive(t, causeAtStart), pgwork.ErrClaimLost)
	proxy.Restore()
}

func TestStaleWorkerChangesNothing(t *testing.T) {
	t.Parallel()
	for name, outcome := range map[string]error{"nil": nil, "error": errBoom, "snooze": pgwork.Snooze(time.Hour)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			far, proxy := f.proxied()
			handler, runs := holding(t, plainTask)
			a := far.start(shortLease, handler)
			ids := f.addAll(plainTask.With(0).Lane("l"), plainTask.With(1).Lane("l"))
			stale := receive(t, runs)
			proxy.Blackhole()
			f.start(pgwork.WorkOptions{Lease: 5 * time.Second}, handler)
			current := receive(t, runs)
			require.Equal(t, ids[0], current.ID)
			const rows = `select array_agg(j::text order by id) from pgwork.job j`
			before := queryOne[[]string](f, rows)

			proxy.Restore()
			assert.ErrorIs(t, stale.Complete(f.ctx, f.begin()), pgwork.ErrClaimLost)
			assert.ErrorIs(t, stale.Complete(stale.ctx, f.begin()), pgwork.ErrClaimLost)
			stale.finish(outcome)
			a.stop()
			assert.Equal(t, before, queryOne[[]string](f, rows))
			assert.Empty(t, runs, "the lane is still held")

			current.finish(nil)
			assert.Equal(t, ids[1], receive(t, runs).ID)
		})
	}
}

func TestStaleRunCannotEndItsOwnWorkersNewClaim(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	far, proxy := f.proxied()
	handler, runs := holding(t, plainTask)
	far.start(steadyLease, handler)
	id := f.add(plainTask.With(0))
	stale := receive(t, runs)
	proxy.Cut()
	f.start(shortLease, succeeding(auditTask))
	f.awaitState(id, pgwork.StateReady)
	proxy.Restore()
	current := receive(t, runs)

	other := f.add(plainTask.With(1))
	beside := receive(t, runs)
	stale.finish(nil)
	beside.finish(nil)
	f.awaitState(other, stateGone)
	current.finish(pgwork.Permanent(errBoom))
	f.awaitState(id, pgwork.StateDead)
}

func TestStaleOutcomeStoredBesideTheCurrentOneChangesNothing(t *testing.T) {
	t.Parallel()
	for name, current := range map[string]error{"succeeds": nil, "dies": pgwork.Permanent(errBoom)} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			handler, runs := holding(t, plainTask)
			w := f.start(pgwork.WorkOptions{}, handler)
			id := f.add(plainTask.With(0))
			stale := receive(t, runs)
			f.exec(`select pgwork.rescue('infinity')`)
			again := receive(t, runs)
			f.add(plainTask.With(1))
			blocker := receive(t, runs)

			// While the settler waits to close the blocker's lease, both outcomes gather.
			tx := f.begin()
			_, err := tx.Exec(f.ctx, `select from pgwork.lease where $1 = any (job_ids) for update`, blocker.ID)
			require.NoError(t, err)
			blocker.finish(nil)
			f.awaitSQL(`select exists (select from pg_stat_activity
				where datname = current_database() and wait_event_type = 'Lock' and query like '%settle%')`)
			w.awaitStatus("running two", func(s pgwork.Status) bool { return s.Running == 2 })
			if current == nil {
				stale.Then(auditTask.With(0))
			}
			stale.finish(nil)
			again.finish(current)
			w.awaitStatus("running none", func(s pgwork.Status) bool { return s.Running == 0 })
			require.NoError(t, tx.Rollback(f.ctx))

			f.awaitState(id, map[bool]pgwork.State{true: stateGone, false: pgwork.StateDead}[current == nil])
			assert.Zero(t, queryOne[int](f, `select count(*) from pgwork.jobs where task = $1`, auditTask.Name))
		})
	}
}

func TestRescueWaitsForAnOpenComplete(t *testing.T) {
	t.Parallel()
	for name, commits := range map[string]bool{"that commits": true, "that rolls back": false} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			far, proxy := f.proxied()
			handler, runs := holding(t, auditTask)
			far.start(pgwork.WorkOptions{Lease: 2 * time.Second, Concurrency: 1}, handler)
			id := f.add(auditTask.With(0))
			run, tx := receive(t, runs), f.begin()
			rescuer, ran := recording(auditTask)
			f.start(shortLease, rescuer)
			require.NoError(t, run.Complete(f.ctx, tx))
			// Asking through tx keeps it from standing idle.
			await := func(query string) {
				eventually(t, query, func() (holds bool) {
					require.NoError(t, tx.QueryRow(f.ctx, query).Scan(&holds))
					return holds
				})
			}

			proxy.Cut()
			await(`select revoked from pgwork.lease`)
			proxy.Restore()
			await(`select exists (select from pgwork.worker where concurrency = 1 and expires_at > clock_timestamp())`)
			assert.True(t, queryOne[bool](f, `select expires_at < now() from pgwork.lease`), "a revoked lease is not renewed")

			if commits {
				require.NoError(t, tx.Commit(f.ctx))
			} else {
				require.NoError(t, tx.Rollback(f.ctx))
			}
			f.awaitSQL(`select not exists (select from pgwork.lease) and (select state = 'succeeded' from pgwork.jobs)`)
			assert.Equal(t, commits, len(ran) == 0, "it runs again only after a rollback")
			assert.Equal(t, 1, f.job(id).Attempt)
		})
	}
}

// completingChild stands still between Complete and its commit until its context ends.
var completingChild = registerChild("completing", func(ctx context.Context, q *pgwork.Queue, _ []string) error {
	return q.Work(ctx, &shortLease, auditTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		err := pay(context.WithoutCancel(ctx), q, job, func() {
			fmt.Println("completed")
			<-ctx.Done()
		})
		fmt.Println("committed:", err == nil)
		return err
	}))
})

func pay(ctx context.Context, q *pgwork.Queue, job *pgwork.Job[int], beforeCommit func()) error {
	return pgx.BeginFunc(ctx, q.Pool(), func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `insert into payment default values`); err != nil {
			return err
		}
		defer beforeCommit()
		return job.Complete(ctx, tx)
	})
}

func TestFrozenCompleteDoesNotHoldAJobForEver(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.exec(`create table payment ()`)
	id := f.add(auditTask.With(0))
	child := f.spawn(completingChild)
	child.line()
	child.signal(syscall.SIGSTOP)

	f.start(shortLease, auditTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		return pay(ctx, f.Queue, job, func() {})
	}))
	f.awaitState(id, pgwork.StateSucceeded)
	child.signal(syscall.SIGCONT)
	assert.Equal(t, "committed: false", child.line())
	assert.Equal(t, 1, queryOne[int](f, `select count(*) from payment`))
}

func TestSuspendedWorkerLearnsThatItsClaimIsLost(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(auditTask.With(0))
	child := f.spawn(hangingChild)
	child.line()
	child.signal(syscall.SIGSTOP)
	handler, runs := holding(t, auditTask)
	f.start(pgwork.WorkOptions{Lease: 5 * time.Second, Concurrency: 1}, handler)
	run := receive(t, runs)

	child.signal(syscall.SIGCONT)
	assert.Equal(t, pgwork.ErrClaimLost.Error(), child.line())
	f.add(auditTask.With(1))
	assert.Equal(t, "started", child.line(), "it works on")
	run.finish(nil)
	assert.Empty(t, f.awaitState(id, pgwork.StateSucceeded).Errors)
}

// poisonedChild exits on payload -1. Payload -2 takes long enough to be beside it when it does.
var poisonedChild = registerChild("poisoned", func(ctx context.Context, q *pgwork.Queue, args []string) error {
	concurrency, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	opts := pgwork.WorkOptions{Lease: 500 * time.Millisecond, Concurrency: concurrency}
	return q.Work(ctx, &opts, plainTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		switch job.Payload {
		case -1:
			os.Exit(3)
		case -2:
			time.Sleep(200 * time.Millisecond)
		}
		return nil
	}))
})

func TestPoisonJobAloneEndsDead(t *testing.T) {
	t.Parallel()
	for _, concurrency := range []string{"1", "10"} {
		t.Run("concurrency "+concurrency, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			jobs := numbered(plainTask, 1000)
			jobs[499], jobs[500], jobs[501] = plainTask.With(-2), plainTask.With(-1), plainTask.With(-2)
			for i := range jobs {
				jobs[i] = jobs[i].MaxAttempts(1)
			}
			poison := f.addAll(jobs...)[500]

			for crashes := 0; ; crashes++ {
				require.LessOrEqual(t, crashes, 8)
				child, crashed := f.spawn(poisonedChild, concurrency), false
				eventually(t, "a crash, or the end", func() bool {
					select {
					case <-child.exited:
						crashed = true
					default:
					}
					return crashed || queryOne[bool](f, `select bool_and(state = 'dead') from pgwork.jobs`)
				})
				if !crashed {
					break
				}
			}
			assert.Equal(t, []int64{poison}, queryOne[[]int64](f, `select array_agg(id) from pgwork.jobs`))
			assert.Contains(t, f.job(poison).LastError, "crashed")
		})
	}
}
