package test

import (
	"context"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/bounds"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// Promise 11: Migrate is safe. Upgrades are in upgrade_test.go.

func TestManyMigrateCallsAtOnceAllSucceed(t *testing.T) {
	t.Parallel()
	dbURL := pgtest.Database(t)
	var callers sync.WaitGroup
	for range 10 {
		f := openFixture(t, dbURL, pgwork.Options{}, oneConnection)
		callers.Go(func() {
			assert.NoError(t, f.Migrate(f.ctx))
			_, err := f.Enqueue(f.ctx, f.pool, plainTask.With(0))
			assert.NoError(t, err)
		})
	}
	callers.Wait()
	assert.Equal(t, 10, openFixture(t, dbURL, pgwork.Options{}).jobsInView())
}

func TestMigrateTakesNoTableLockWhenNothingIsToDo(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tables := queryOne[string](f, `select string_agg('pgwork.' || tablename, ', ') from pg_tables where schemaname = 'pgwork'`)
	_, err := f.begin().Exec(f.ctx, `lock `+tables+` in access exclusive mode`)
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(f.ctx, patience)
	defer cancel()
	assert.NoError(t, f.Migrate(ctx))
}

func TestMigrateLeavesItsConnectionAsItWas(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{}, oneConnection)
	const session = `select array_agg(name || '=' || setting order by name) ||
		array(select locktype from pg_locks where pid = pg_backend_pid() and locktype = 'advisory')
		from pg_settings where name not like 'plpgsql.%'`
	before := queryOne[[]string](f, session)
	assert.Equal(t, before, queryOne[[]string](f.migrated(), session))
}

func TestSchemaFileRunsTwiceUnderPlainPsql(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{})
	for i := range 2 {
		_, err := f.client("psql", "", "-X", "--set=ON_ERROR_STOP=1", "-f", "schema.sql")
		require.NoError(t, err)
		f.add(plainTask.With(i))
	}
	handler, ran := recording(plainTask)
	f.migrated().drain(oneAtATime, handler)
	assert.Equal(t, []int{0, 1}, payloadsOf(ran))
	assert.Zero(t, queryOne[int](f, `select count(*) from pg_class where relnamespace = 'public'::regnamespace`))
}

func TestSchemaKeepsItsRules(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const (
		functions = `select proname from pg_proc where pronamespace = 'pgwork'::regnamespace `
		tables    = `select relname from pg_class c where relnamespace = 'pgwork'::regnamespace and relkind = 'r' `
	)
	for rule, breakers := range map[string]string{
		"no overloads, which make old calls ambiguous": functions + `group by 1 having count(*) > 1 and (proname <> 'remove_job' or max(pronargdefaults) > 0)`,
		"a definer's search_path is fixed":             functions + `and prosecdef and ('search_path=pgwork, pg_temp' = any (proconfig)) is not true`,
		"a definer needs a grant":                      functions + `and prosecdef and has_function_privilege('public', oid, 'execute')`,
		"a trigger runs as its definer":                functions + `and prorettype = 'trigger'::regtype and not prosecdef`,
		"every table has a primary key":                tables + `and not exists (select from pg_index where indrelid = c.oid and indisprimary)`,
		"every table is logged":                        tables + `and relpersistence <> 'p'`,
	} {
		assert.Empty(t, queryOne[[]string](f, `select array(`+breakers+`)::text[]`), rule)
	}
}

// The schema can't read Go's constants, so it has the few that it needs as well.
func TestSchemaAndGoAgreeOnLimitsAndDefaults(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	assert.Equal(t, bounds.DefaultMaxAttempts, f.job(f.add(plainTask.With(0))).MaxAttempts)
	for cast, limit := range map[string]int{
		`select repeat('x', $1)::pgwork.label`: bounds.MaxNameBytes, `select $1::int::pgwork.payload_size`: bounds.MaxPayloadBytes,
	} {
		f.exec(cast, limit)
		_, err := f.pool.Exec(f.ctx, cast, limit+1)
		assert.Error(t, err, cast)
	}
}

// The interface for other languages.

func TestAddJobTakesGraphileWorkersParameters(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const row = `select concat_ws(' ', task, payload, lane, extract(year from run_at) = 2100, max_attempts, key, priority, meta, state, attempt)
		from pgwork.jobs where id = $1`
	for call, want := range map[string]string{
		`add_job('t')`: `t {} f 25 0 ready 0`,
		`add_job('t', null, null, null, null, null, null, null, null)`:               `t {} f 25 0 ready 0`,
		`add_job('t', '[1]', 'l', '2100-06-01', 3, 'k', -2, '{f}', 'unsafe_dedupe')`: `t [1] l t 3 k -2 {"f": "true"} scheduled 0`,
		`add_job(job_key_mode => 'preserve_run_at', flags => '{}', priority => 1, job_key => 'j', max_attempts => 2,
			run_at => '-infinity', queue_name => null, payload => '7', identifier => 'u')`: `u 7 f 2 j 1 ready 0`,
	} {
		assert.Equal(t, want, queryOne[string](f, row, queryOne[int64](f, `select pgwork.`+call)), call)
	}
}

func TestAddJobRefusesBadInputByName(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for call, cause := range map[string]string{
		`add_job(null)`:                          "identifier",
		`add_job('')`:                            "512",
		`add_job('t', '{')`:                      "json",
		`add_job('t', max_attempts => 0)`:        "max_attempts",
		`add_job('t', run_at => 'infinity')`:     "run_at",
		`add_job('t', job_key_mode => 'merge')`:  "job_key_mode",
		`add_job('t', queue_name => '')`:         "512",
		`add_jobs('{"(t,,,,,,,)","(,,,,,,,)"}')`: "identifier",
	} {
		_, err := f.pool.Exec(f.ctx, `select pgwork.`+call)
		assert.ErrorContains(t, err, cause, call)
	}
	assert.Zero(t, f.jobsInView())
}

func TestAddJobsReturnsIDsInOrder(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	assert.Empty(t, queryOne[[]int64](f, `select array(select pgwork.add_jobs('{}') union all select pgwork.add_jobs(null))`))
	ids := queryOne[[]int64](f, `select array(select pgwork.add_jobs(array(
		select ('plain', to_json(n), null, null, null, null, nullif(-n, 0), null)::pgwork.job_spec from generate_series(0, 2) n)))`)
	require.Len(t, ids, 3)
	handler, ran := recording(plainTask)
	f.drain(oneAtATime, handler)
	for want := 2; want >= 0; want-- {
		job := receive(t, ran)
		assert.Equal(t, []any{ids[want], want}, []any{job.ID, job.Payload})
	}
}

func TestTriggerEnqueuesUnderTheWorkersSettings(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.exec(`create table account (id int);
		create function welcome() returns trigger language plpgsql as
			$$ begin perform pgwork.add_job('welcome', to_json(new.id)); return null; end $$;
		create trigger welcome after insert on account for each row execute function welcome()`)
	task := pgwork.Task[int]{Name: "welcome", MaxAttempts: 2, Backoff: noBackoff}
	runs := f.holdRuns(task)
	f.exec(`insert into account values (42)`)
	for range 2 {
		f.nextRun(runs, 42).finish(errBoom)
	}
	f.awaitSQL(`select (state, attempt, max_attempts, last_error) = ('dead', 2, 2, 'boom') from pgwork.jobs`)
}
