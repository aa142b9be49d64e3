package test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// addExpired adds kept jobs whose time is over, each with a payload of that many bytes.
func (f *fixture) addExpired(task string, jobs, bytes int) {
	f.t.Helper()
	f.exec(`alter table pgwork.job alter payload set storage external`) // as if it didn't compress
	f.exec(`insert into pgwork.job (id, due_at, created_at, finished_at, state, size, task, payload)
		select nextval('pgwork.job_id'), now(), now(), now(), 'succeeded', $3::int, $1, to_json(repeat('x', $3))
		from generate_series(1, $2)`, task, jobs, bytes)
}

func TestSweepTakesLargeJobsInPagesUnderAShortTimeout(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addExpired("a", 200, 1<<20)
	f.exec(`create table swept (transaction xid8 default pg_current_xact_id(), jobs bigint);
		create function note() returns trigger language plpgsql as $$ begin
			insert into public.swept (jobs) select count(*) from gone where task = 'a' having count(*) > 0;
			perform pg_sleep(0.3) from gone where id = 1; -- one job alone outlasts the timeout
			return null;
		end $$;
		create trigger note after delete on pgwork.job referencing old table as gone execute function note()`)
	hurried := openFixture(t, f.url, pgwork.Options{}, withSetting("statement_timeout", "250ms"))
	handler, ran := recording(taskA)
	f.add(taskA.With(1))
	hurried.start(pgwork.WorkOptions{}, handler)
	receive(t, ran)
	f.awaitSQL(`select not exists (select from pgwork.job)`)
	assert.Equal(t, 1, queryOne[int](f, `select max(jobs) from swept`), "a page is a megabyte")
	assert.Greater(t, queryOne[int](f, `select count(distinct transaction) from swept`), 1)
}

func TestSweepThatFailsKeepsNoWorkerFromStarting(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addExpired("a", 1, 1)
	f.exec(`create function refuse() returns trigger language plpgsql as $$ begin raise 'not today'; end $$;
		create trigger refuse before delete on pgwork.job for each row when (old.state = 'succeeded') execute function refuse()`)
	handler, ran := recording(taskA)
	f.add(taskA.With(1))
	f.start(pgwork.WorkOptions{Lease: 4 * time.Second}, handler)
	receive(t, ran)
	eventually(t, "it is logged", func() bool { return strings.Contains(f.logs.String(), "can't remove expired jobs") })
	f.exec(`create or replace function refuse() returns trigger language plpgsql as $$ begin return old; end $$`)
	f.awaitSQL(`select not exists (select from pgwork.job)`)
}

func TestAnyWorkerSweepsTheJobsOfARenamedTask(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addExpired("old name", 12000, 1)
	f.addExpired("older name", 2, 1)
	f.exec(`update pgwork.job set state = 'canceled' where id = 12001`)
	f.exec(`update pgwork.job set due_at = now() + interval '1 hour' where id = 1`)
	handler, _ := recording(taskA)
	f.drain(pgwork.WorkOptions{}, handler)
	assert.Equal(t, []int64{1}, queryOne[[]int64](f, `select array(select id from pgwork.job limit 5)`))
}

func TestSweepCostsNoMoreForManyDeclaredTasks(t *testing.T) {
	t.Parallel()
	f := newMeteredFixture(t)
	f.addExpired("kept", 20000, 1)
	f.exec(`update pgwork.job set due_at = now() + interval '1 hour'`)
	f.exec(`vacuum pgwork.job`)
	cost := func(tasks int) int {
		var handlers []pgwork.Handler
		for i := range tasks {
			handler, _ := recording(pgwork.Task[int]{Name: fmt.Sprint(i), Keep: time.Hour})
			handlers = append(handlers, handler)
		}
		w := f.start(pgwork.WorkOptions{Lease: time.Second}, handlers...)
		defer w.stop()
		const swept = `select coalesce(sum(calls), 0) >= 10 from pg_stat_statements where query like '%"pgwork".sweep_expired%'`
		f.meter(func() { f.awaitSQL(swept) }) // each connection fills its caches
		sweeps := f.meter(func() { f.awaitSQL(swept) })["sweep_expired"]
		return sweeps.Buffers / sweeps.Calls
	}
	require.Less(t, cost(300), cost(1)+150)
}
