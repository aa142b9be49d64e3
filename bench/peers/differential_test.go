package peers

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// The two listings give each waiting job as text. A run time that no call gave shows as "now".
const (
	graphileListing = `select array(
		select concat_ws(' | ', v.task_identifier, j.payload::jsonb, 'lane ' || v.queue_name, 'key ' || j.key, j.priority, j.max_attempts,
			case when abs(extract(epoch from j.run_at - now())) < 86400 then 'now' else j.run_at::text end,
			array(select jsonb_object_keys(j.flags)), j.attempts, j.last_error)
		from graphile_worker._private_jobs j join graphile_worker.jobs v using (id) where j.is_available order by j.id)`
	pgworkListing = `select array(
		select concat_ws(' | ', task, payload::jsonb, 'lane ' || lane, 'key ' || key, priority, max_attempts,
			case when abs(extract(epoch from run_at - now())) < 86400 then 'now' else run_at::text end,
			array(select jsonb_object_keys(meta)), attempt, last_error)
		from pgwork.jobs where state in ('scheduled', 'blocked', 'ready') order by id)`
)

// call runs a statement on both libraries, whose schema it calls LIB, and returns how each answered.
func (d *database) call(statement string) (graphileErr, pgworkErr error) {
	_, graphileErr = d.pool.Exec(d.ctx, strings.ReplaceAll(statement, "LIB", "graphile_worker"))
	_, pgworkErr = d.pool.Exec(d.ctx, strings.ReplaceAll(statement, "LIB", "pgwork"))
	return graphileErr, pgworkErr
}

func (d *database) clear() {
	d.exec(`truncate graphile_worker._private_jobs; select pgwork.delete_jobs(array(select id from pgwork.jobs))`)
}

// failKey makes a key's job look as it does after its first attempt has failed.
func (d *database) failKey(key string) {
	d.exec(`update graphile_worker._private_jobs set attempts = 1, last_error = 'boom' where key = $1 and max_attempts > 1`, key)
	d.exec(`update pgwork.job set attempts = 1, errors = '[{"error": "boom"}]' where key = $1 and max_attempts is distinct from 1`, key)
}

type generator struct{ *rand.Rand }

func (g generator) pick(choices ...string) string { return choices[g.IntN(len(choices))] }

// spec returns add_job's first eight arguments. Each key is used with one task only.
func (g generator) spec(key int) []string {
	keyText := g.pick("null", fmt.Sprintf("'k%d'", key), fmt.Sprintf("'k%d'", key), fmt.Sprintf("'k%d'", key))
	n := g.IntN(1000)
	return []string{
		fmt.Sprintf("'task%d'", key%2),
		g.pick("null", "'null'", "'[]'", "' [ ] '", fmt.Sprintf("'[%d]'", n), fmt.Sprintf(`' [[%d], "]"] '`, n), fmt.Sprintf(`'{"n": %d}'`, n), `'"é"'`),
		g.pick("null", "null", "'a'", "'b'"),
		g.pick("null", fmt.Sprintf("'%d-01-01Z'", 2100+n), fmt.Sprintf("'%d-01-01Z'", 1980+n%30)),
		g.pick("null", "1", "5", "32767"),
		keyText,
		g.pick("null", "0", "-32768", "7"),
		g.pick("null", "'{}'", "'{x}'", "'{y,x,y}'"),
	}
}

func (g generator) statement(keys int) string {
	key := g.IntN(keys)
	switch n := g.IntN(20); {
	case n < 2:
		return fmt.Sprintf("select LIB.remove_job(%s)", g.pick(fmt.Sprintf("'k%d'", key), fmt.Sprintf("job_key => 'k%d'", key), "null"))
	case n < 4:
		return fmt.Sprintf("select LIB.add_jobs(array[(%s), (%s)]::LIB.job_spec[], %s)",
			strings.Join(g.spec(key), ", "), strings.Join(g.spec((key+1)%keys), ", "), g.pick("true", "false", "null"))
	}
	args := append(g.spec(key), g.pick("null", "'replace'", "'preserve_run_at'", "'preserve_run_at'", "'unsafe_dedupe'"))
	switch g.IntN(12) {
	case 0:
		args[4] = g.pick("0", "-1")
	case 1:
		args[5] = g.pick("''", "repeat('k', 513)")
	case 2, 3, 4:
		names := strings.Fields("identifier payload queue_name run_at max_attempts job_key priority flags job_key_mode")
		var named []string
		for _, i := range g.Perm(len(args)) {
			if args[i] != "null" {
				named = append(named, names[i]+" => "+args[i])
			}
		}
		args = named
	}
	return "select LIB.add_job(" + strings.Join(args, ", ") + ")"
}

func TestSameCallsGiveTheSameJobs(t *testing.T) {
	t.Parallel()
	const seeds, calls, keys = 20, 50, 4
	d := newGraphileDatabase(t)
	refused := 0
	for seed := range uint64(seeds) {
		g := generator{rand.New(rand.NewPCG(seed, 0))}
		d.clear()
		for range calls {
			if g.IntN(6) == 0 {
				d.failKey(fmt.Sprint("k", g.IntN(keys)))
			}
			statement := g.statement(keys)
			graphileErr, pgworkErr := d.call(statement)
			require.Equal(t, graphileErr == nil, pgworkErr == nil, "seed %d: %s\n%v\n%v", seed, statement, graphileErr, pgworkErr)
			if pgworkErr != nil {
				refused++
			}
			require.ElementsMatch(t, query[[]string](d, graphileListing), query[[]string](d, pgworkListing), "seed %d: %s", seed, statement)
		}
	}
	assert.InDelta(t, seeds*calls/8, refused, seeds*calls/10, "some calls are refused, and most are not")
}

// Each of these is listed in docs/from-graphile-worker.md.
func TestDeliberateDifferences(t *testing.T) {
	t.Parallel()
	d := newGraphileDatabase(t)
	const refused = -1
	for statement, want := range map[string]struct{ graphile, pgwork int }{ // how many jobs result
		`LIB.add_job('a', job_key => 'k'), LIB.add_job('b', job_key => 'k')`:                         {1, 2},
		`LIB.add_job('a', job_key => 'k'), LIB.add_job('b', job_key => 'k'), LIB.remove_job('k')`:    {0, 0},
		`LIB.add_jobs(array_fill(('a', null, null, null, null, 'k', 0, null)::LIB.job_spec, '{2}'))`: {refused, 1},
		`LIB.add_job(repeat('a', 129), queue_name => repeat('q', 129))`:                              {refused, 1},
		`LIB.add_job('a', priority => 32768, max_attempts => 32768)`:                                 {refused, 1},
		`LIB.add_job('a', flags => '{x,null}')`:                                                      {refused, 1},
		`LIB.add_job('a', job_key => repeat('é', 257))`:                                              {1, refused},
		`LIB.add_job('')`:                                  {1, refused},
		`LIB.add_job('a', queue_name => '')`:               {1, refused},
		`LIB.add_job('a', flags => '{""}')`:                {1, refused},
		`LIB.add_job('a', run_at => 'infinity')`:           {1, refused},
		`LIB.add_job('a', to_json(repeat('x', 16 << 20)))`: {1, refused},
		`LIB.add_job('a', job_key_mode => 'typo')`:         {1, refused},
	} {
		d.clear()
		count := func(err error, view string) int {
			if err != nil {
				return refused
			}
			return query[int](d, `select count(*) from `+view)
		}
		graphileErr, pgworkErr := d.call("select " + statement)
		assert.Equal(t, want.graphile, count(graphileErr, "graphile_worker.jobs"), statement)
		assert.Equal(t, want.pgwork, count(pgworkErr, "pgwork.jobs"), statement)
	}
}

func TestKeysOfRunningAndDeadJobs(t *testing.T) {
	t.Parallel()
	d := newGraphileDatabase(t)
	both := func(statement string) {
		t.Helper()
		require.NoError(t, errors.Join(d.call(statement)))
	}
	both(`select LIB.add_job(task, '1', job_key => task || use, max_attempts => case task when 'flaky' then 1 end)
		from unnest('{slow,flaky}'::text[]) task, unnest('{-replace,-dedupe,-remove}'::text[]) use`)
	require.NoError(t, d.graphile("graphile_worker", "fail").Run())
	d.start(d.graphile("graphile_worker", "work"))
	worked := make(chan error)
	go func() {
		worked <- d.Work(d.ctx, nil,
			pgwork.Task[int]{Name: "slow"}.Handler(func(context.Context, *pgwork.Job[int]) error { <-d.ctx.Done(); return nil }),
			pgwork.Task[int]{Name: "flaky"}.Handler(func(context.Context, *pgwork.Job[int]) error { return errors.New("boom") }))
	}()
	t.Cleanup(func() { assert.NoError(t, <-worked) })
	d.await(`select (select count(locked_at) from graphile_worker.jobs) = 3
		and count(*) filter (where state = 'running') = 3 and count(*) filter (where state = 'dead') = 3 from pgwork.jobs`)

	both(`select LIB.add_job(task, '2', job_key => task || '-replace', run_at => '2100-01-01Z'),
		LIB.add_job(task, '2', job_key => task || '-dedupe', run_at => '2100-01-01Z', job_key_mode => 'unsafe_dedupe'),
		LIB.remove_job(task || '-remove') from unnest('{slow,flaky}'::text[]) task`)
	assert.ElementsMatch(t, []string{
		"1 running, last attempt", "2 slow-replace", // the two may overlap
		"1 slow-dedupe running",
		"1 running, last attempt",
		"1 dead", "2 flaky-replace",
		"1 flaky-dedupe dead", // nothing is added
	}, query[[]string](d, `select array_agg(concat_ws(' ', payload, key, case
		when locked_at is not null and attempts < max_attempts then 'running' when locked_at is not null then 'running, last attempt'
		when attempts >= max_attempts then 'dead' end)) from graphile_worker._private_jobs`))
	assert.ElementsMatch(t, []string{
		"1 slow-replace running", "2 slow-replace blocked",
		"1 slow-dedupe running",
		"1 slow-remove running, last attempt",
		"1 flaky-replace dead", "2 flaky-replace scheduled",
		"1 flaky-dedupe dead", "2 flaky-dedupe scheduled",
		"1 flaky-remove dead", // it stays
	}, query[[]string](d, `select array_agg(concat_ws(' ', payload, key, state)
		|| case when state = 'running' and attempt = max_attempts then ', last attempt' else '' end) from pgwork.jobs`))
}
