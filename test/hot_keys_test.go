package test

import (
	"context"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
)

// Each producer waits for the key while another holds it, so its job is locked nearly all the time.
func TestKeyThatIsAlwaysHeldStillRuns(t *testing.T) {
	t.Parallel()
	const period, runs = 500 * time.Millisecond, 5
	for name, c := range map[string]struct {
		spec   func(pgwork.Spec) pgwork.Spec
		period time.Duration
		err    error
	}{
		"Throttle":  {func(s pgwork.Spec) pgwork.Spec { return s.Throttle("k").Delay(period) }, period, nil},
		"in a lane": {func(s pgwork.Spec) pgwork.Spec { return s.Throttle("k").Delay(period).Lane("l").Group("g") }, period, nil},
		"failing":   {func(s pgwork.Spec) pgwork.Spec { return s.Throttle("k").Delay(period) }, period, errAttempt},
		"Debounce":  {func(s pgwork.Spec) pgwork.Spec { return s.Debounce("k") }, 0, nil},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			var sent atomic.Int64
			var stop atomic.Bool
			var producers errgroup.Group
			defer func() {
				stop.Store(true)
				assert.NoError(t, producers.Wait())
			}()
			for range 4 {
				conn := f.begin().Conn()
				_, err := conn.Exec(f.ctx, "rollback")
				require.NoError(t, err)
				producers.Go(func() (err error) {
					for err == nil && !stop.Load() {
						err = pgx.BeginFunc(f.ctx, conn, func(tx pgx.Tx) error {
							_, err := f.Enqueue(f.ctx, tx, c.spec(keptTask.With(int(sent.Add(1)))))
							time.Sleep(20 * time.Millisecond)
							return err
						})
					}
					return err
				})
			}
			ran := make(chan *pgwork.Job[int], 1<<14)
			f.start(pgwork.WorkOptions{}, keptTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
				ran <- job
				return c.err
			}))
			// The producers' commits are the clock, so that a loaded machine slows both sides.
			first, from := receive(t, ran), sent.Load()
			for range runs - 1 {
				receive(t, ran)
			}
			require.GreaterOrEqual(t, receive(t, ran).RunAt.Sub(first.RunAt), runs*c.period/2)
			require.Less(t, sent.Load()-from, int64(runs*3*period/(20*time.Millisecond)))
		})
	}
}

func TestKeyLeavesAJobToTheWorkerThatSkippedIt(t *testing.T) {
	t.Parallel()
	for name, arrange := range map[string]func(*fixture, pgwork.Spec) pgwork.Spec{
		"ready":          func(_ *fixture, s pgwork.Spec) pgwork.Spec { return s },
		"in a group":     func(_ *fixture, s pgwork.Spec) pgwork.Spec { return s.Group("g") },
		"first in line":  func(_ *fixture, s pgwork.Spec) pgwork.Spec { return s.Lane("l") },
		"after a parent": func(f *fixture, s pgwork.Spec) pgwork.Spec { return s.After(f.add(taskB.With(0))) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			id := f.add(arrange(f, taskA.With(1).Throttle("k")))
			locking := f.lockingJob(id)
			f.drain(oneAtATime, taskA.Handler(func(context.Context, *pgwork.Job[int]) error { return nil }),
				taskB.Handler(func(context.Context, *pgwork.Job[int]) error { return nil }))
			require.NoError(t, locking.Rollback(f.ctx))
			f.exec(`update pgwork.job_wanted set until = until + interval '1 minute'`) // the machine may be slow

			producer := f.begin()
			require.NotEqual(t, id, f.addIn(producer, taskA.With(2).Throttle("k")))
			runs := f.holdRuns(taskA)
			f.nextRun(runs, 1).finish(nil)
			require.NoError(t, producer.Commit(f.ctx))
			f.nextRun(runs, 2)
		})
	}
}

// buffersOf returns how many buffers a statement reads, in a transaction of its own.
func (f *fixture) buffersOf(statement string) int {
	f.t.Helper()
	plan := queryOne[[]struct{ Plan map[string]any }](f, `explain (analyze, buffers, format json) `+statement)[0].Plan
	return int(plan["Shared Hit Blocks"].(float64) + plan["Shared Read Blocks"].(float64))
}

func TestKeyUsedOftenInOneTransactionCostsTheSameEachTime(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		calls, keys int
		runAt       string
	}{
		"debounced": {10_000, 1, `clock_timestamp() + interval '5 seconds'`},
		"two keys":  {3000, 2, `null`},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			buffers := f.buffersOf(fmt.Sprintf(`select count(pgwork.add_job('a', to_json(n), run_at => %s, job_key => (n %% %d)::text))
				from generate_series(1, %d) n`, c.runAt, c.keys, c.calls))
			assert.Less(t, buffers/c.calls, 70)
			assert.Equal(t, c.keys, f.jobsInView())
			assert.Equal(t, c.calls, queryOne[int](f, `select max(payload::text::int) from pgwork.jobs`))
			assert.True(t, queryOne[bool](f, `select bool_and(due_at - run_at <= interval '0.1 s' and due_at >= run_at or state = 'ready') from pgwork.job`))
		})
	}
}

// The statement is longer than any call of add_job could afford to read.
func TestRowTriggerUnderALongStatement(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.exec(`create table notes (body text);
		create function noted() returns trigger language plpgsql as $$ begin perform pgwork.add_job('a'); return null; end $$;
		create trigger noted after insert on notes for each row execute function noted();
		create sequence reads;
		create function pgwork.current_query() returns text language sql
			as $$ select pg_catalog.current_query() from nextval('public.reads') $$;
		alter function pgwork.wake_at_commit set search_path = pgwork, pg_catalog`)
	row := "('" + strings.Repeat("x", 100) + "')"
	f.exec(`insert into notes values ` + strings.Repeat(row+",", 4999) + row)
	require.Equal(t, 5000, f.jobsInView())
	require.Equal(t, 2, queryOne[int](f, `select nextval('reads')`), "the statement's text is read once")
}

func TestSuccessorTakesOverChildrenInPages(t *testing.T) {
	t.Parallel()
	const children = 30_000
	f := newFixture(t)
	older := f.add(taskA.With(1).Debounce("k"))
	f.addAll(repeated(taskB.With(0).AfterFinished(older), children)...)
	f.exec(`create table pages (tx xid8, edges bigint);
		create function count_page() returns trigger language plpgsql as
			'begin insert into public.pages select pg_current_xact_id(), count(*) from added; return null; end';
		create trigger count_page after insert on pgwork.edge referencing new table as added execute function count_page()`)
	runs := f.holdRuns(taskA)
	first := f.nextRun(runs, 1)
	newer := f.add(taskA.With(2).Debounce("k"))
	first.finish(errAttempt)
	f.nextRun(runs, 2)
	f.requireBlocked()
	assert.Equal(t, children, queryOne[int](f, `select count(*) from pgwork.edge where parent = $1`, newer))
	assert.Equal(t, children, queryOne[int](f, `select count(*) from pgwork.jobs where state = 'blocked' and parents_canceled is null`))
	assert.LessOrEqual(t, queryOne[int](f, `select max(edges) from (select sum(edges) as edges from pages group by tx) p`), 5000)
}

func TestSuccessorWaitsUntilItHasEveryChild(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	older := f.add(taskA.With(1).Debounce("k"))
	children := f.addAll(repeated(taskA.With(4).After(older), 2)...)
	first, locking := f.nextRun(runs, 1), f.lockingJob(children[0])
	newer := f.add(taskA.With(2).Debounce("k").Delay(time.Hour))
	first.finish(pgwork.Snooze(time.Hour))
	f.awaitState(older, pgwork.StateCanceled)

	// Were this to give the successor a parent, the child that is left could not follow it.
	newest := f.add(taskA.With(3).Debounce("k").After(older))
	require.NotEqual(t, newer, newest)
	require.Equal(t, pgwork.StateBlocked, f.job(newer).State)
	require.NoError(t, locking.Rollback(f.ctx))
	f.awaitSQL(`select not exists (select from pgwork.edge where parent = $1)`, older)
	heirs := []int64{newer, newest} // the newest takes over in its turn
	require.Equal(t, 2, queryOne[int](f, `select count(*) from pgwork.edge where parent = any ($1) and child = any ($2)`, heirs, children))
}
