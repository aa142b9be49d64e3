package test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

func TestJobsAheadOfTheirStreamsTurnAreFound(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	old := f.add(taskA.With(0).Group("g"))
	f.exec(`delete from pgwork.turn`) // as after an upgrade
	f.limitGroup("g", pgwork.Limit{Rate: 1, Per: 100 * time.Millisecond})
	f.addAll(repeated(taskA.With(1).Group("g"), 2000)...) // the stream never runs dry
	handler, _ := recording(taskA)
	f.start(rescuing, handler)
	f.awaitState(old, stateGone)
}

func TestLimitedGroupRunsByPriority(t *testing.T) {
	t.Parallel()
	const groups, urgent = 50, 30
	f := newFixture(t)
	f.limitGroup("g*", pgwork.Limit{Concurrency: 1})
	for range urgent {
		f.addAll(append(inGroups(taskA.With(1).Priority(1), "g", groups), inGroups(taskA.With(0), "g", groups)...)...)
	}
	handler, ran := recording(taskA)
	f.drain(pgwork.WorkOptions{Concurrency: 100}, handler)
	started := map[string]int{}
	for range 2 * urgent * groups {
		job := receive(t, ran)
		require.Equal(t, started[job.Group]/urgent, job.Payload, "after %d jobs of its group", started[job.Group])
		started[job.Group]++
	}
}

// A claim of the last release takes the same locks, and counts nothing.
func TestLimitHoldsBesideAClaimThatCountsNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitTask("a", pgwork.Limit{Concurrency: 1})
	f.drain(pgwork.WorkOptions{}, taskA.Handler(func(context.Context, *pgwork.Job[int]) error { return nil }))
	ids := f.addAll(numbered(taskA, 2)...)

	const freeSlots = `select (allowances[1]).free_slots from read_allowances('{a}', '{""}')`
	old, reader := f.begin(), f.begin()
	_, err := old.Exec(f.ctx, fmt.Sprintf(`set local search_path = pgwork; select lock_limits('{a}');
		update job set lease = 1 where id = %d;
		insert into lease values (1, 'old', now(), 'infinity', false, '{a}', '{""}', '{%[1]d}')`, ids[0]))
	require.NoError(t, err)
	_, err = reader.Exec(f.ctx, `set local search_path = pgwork`)
	require.NoError(t, err)
	var free int
	read := make(chan error, 1)
	go func() { read <- reader.QueryRow(f.ctx, freeSlots).Scan(&free) }()
	eventually(t, "the reader waits for the lock", func() bool {
		return len(read) > 0 || queryOne[bool](f, `select cardinality(pg_blocking_pids($1)) > 0`, reader.Conn().PgConn().PID())
	})
	require.NoError(t, old.Commit(f.ctx))
	require.NoError(t, receive(t, read))
	require.Zero(t, free)
}

func TestRescueOfAnUncountedJobFreesNoOtherJobsSlot(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitTask("a", pgwork.Limit{Concurrency: 2})
	runs := f.holdRuns(taskA)
	f.add(taskA.With(0))
	f.nextRun(runs, 0)
	f.awaitSQL(`select not exists (select from pgwork.limit_change)`)

	tx := f.begin()
	_, err := tx.Exec(f.ctx, `set local search_path = pgwork; select add_job('a');
		update job set lease = 1 where lease is null;
		insert into lease select 1, 'old', now(), '-infinity', false, '{a}', '{""}', array(select id from job where lease = 1);
		select rescue(now())`)
	require.NoError(t, err)
	var running int
	require.NoError(t, tx.QueryRow(f.ctx, `select running from usage_of('task', 'a')`).Scan(&running))
	require.Equal(t, 1, running)
	require.NoError(t, tx.Rollback(f.ctx))
}
