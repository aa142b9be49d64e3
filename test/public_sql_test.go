package test

import (
	"fmt"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestPublicFunctionsTakeAnyCollation(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.exec(`do $$ begin
		create collation anycase (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
	exception when feature_not_supported then -- a build without ICU
		create collation anycase from "POSIX";
	end $$`)
	for i, collations := range [][2]string{{`"POSIX"`, `"POSIX"`}, {`"C"`, `"POSIX"`}, {`anycase`, `anycase`}, {`"default"`, `anycase`}} {
		f.exec(fmt.Sprintf(`create table t%d as select 'a'::text collate %s as task, 'k'::text collate %[3]s as key,
			'K'::text collate %[3]s as upper, 'replace'::text collate %[3]s as mode`, i, collations[0], collations[1]))
		call := func(sql string) int64 {
			return queryOne[int64](f, fmt.Sprintf(`select coalesce((select pgwork.%s from t%d), 0)`, sql, i))
		}
		const (
			add     = `add_job(task, '[1]', key, job_key => key, flags => array[key, upper], job_key_mode => mode)`
			addMany = `add_jobs(array[(task, '[2]', key, null, null, key, null, array[key])::pgwork.job_spec])`
		)
		call(`add_job(task)`)
		id := call(add)
		assert.Equal(t, []int64{id, id}, []int64{call(add), call(addMany)}, collations)
		assert.Zero(t, call(`remove_job(upper)`), collations)
		assert.Equal(t, id, call(`remove_job(key)`), collations)
		assert.Equal(t, call(addMany), call(`remove_job(key, task)`), collations)
	}
	assert.Equal(t, 4, f.jobsInView())
}

// requireGraphileWorkersSQL runs the calls of graphile-worker's users, beside those of the first release's.
func (f *fixture) requireGraphileWorkersSQL() {
	f.t.Helper()
	const add = `pgwork.add_job('t', job_key => 'k')`
	id := queryOne[int64](f, `select `+add)
	for _, query := range []string{
		`select id from ` + add, `select * from ` + add, `select add_job from ` + add, `select j from ` + add + ` j`,
		`select id from pgwork.add_jobs(array[('t', null, null, null, null, 'k', null, null)::pgwork.job_spec])`,
	} {
		assert.Equal(f.t, id, queryOne[int64](f, query), query)
	}
	assert.Equal(f.t, "bigint", queryOne[string](f, `select pg_typeof(`+add+`)::text`))
	for _, query := range []string{
		`select id from pgwork.remove_job('k')`, `select pgwork.remove_job(job_key => 'k')`, `select pgwork.remove_job('k', 't')`,
		`select pgwork.remove_job(identifier => null, job_key => 'k')`,
	} {
		assert.Equal(f.t, queryOne[int64](f, `select `+add), queryOne[int64](f, query), query)
	}
	for _, signature := range []string{
		`remove_job(text)`, `remove_job(text, text)`, `add_job(text, json, text, timestamptz, integer, text, integer, text[], text)`,
	} {
		assert.True(f.t, queryOne[bool](f, `select to_regprocedure('pgwork.' || $1) is not null`, signature), signature)
	}
}

func TestGraphileWorkersSQLWorks(t *testing.T) {
	t.Parallel()
	newFixture(t).requireGraphileWorkersSQL()
}

func TestUpgradeKeepsTheGrantsAndUsersOfPublicFunctions(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Cluster(t).URL, pgwork.Options{}) // roles belong to a whole cluster
	buildLastRelease(t).start(t, f.url, "work").stop()
	f.exec(`create user "a producer"; create user stranger; grant usage on schema pgwork to "a producer", stranger;
		grant execute on function pgwork.add_job, pgwork.add_jobs, pgwork.remove_job to "a producer";
		create function forget(key text) returns bigint return pgwork.remove_job(key)`)
	f.migrated()
	producer := openFixture(t, f.url, pgwork.Options{}, func(c *pgxpool.Config) { c.ConnConfig.User = "a producer" })
	producer.requireGraphileWorkersSQL()
	assert.Equal(t, queryOne[int64](producer, `select pgwork.add_job('t', job_key => 'k')`), queryOne[int64](producer, `select forget('k')`))
	require.False(t, queryOne[bool](f, `select has_function_privilege('stranger', 'pgwork.remove_job(text)', 'execute')`))
}
