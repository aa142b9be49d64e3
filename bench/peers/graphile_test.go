package peers

import (
	"bytes"
	"context"
	"encoding/json"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/importer"
)

func TestImportFromGraphile(t *testing.T) {
	t.Parallel()
	d := newGraphileDatabase(t)
	const payload = `{"big": 9007199254740993,  "nul": "\u0000"}`
	d.exec(`select graphile_worker.add_job('full', $1::text::json, 'mail', '2100-01-01Z', 7, 'key', -3, '{a,b}')`, payload)
	d.exec(`select graphile_worker.add_job('flaky', '1', max_attempts => 2), graphile_worker.add_job('flaky', '2', max_attempts => 1)`)
	require.NoError(t, d.graphile("graphile_worker", "fail").Run())
	d.exec(`select graphile_worker.add_job('slow', queue_name => 'busy')`)
	d.start(d.graphile("graphile_worker", "work"))
	d.await(`select count(locked_at) = 1 from graphile_worker.jobs`)
	d.exec(`select graphile_worker.add_job('behind', queue_name => 'busy'),
		graphile_worker.add_job('line', '4', 'line', priority => 1), graphile_worker.add_job('line', '2', 'line'),
		graphile_worker.add_job('line', '3', 'line'), graphile_worker.add_job('line', '1', 'line', '-infinity'),
		graphile_worker.add_job('never', run_at => 'infinity'), graphile_worker.add_job('long', job_key => repeat('é', 300)),
		graphile_worker.add_job('unnamed', queue_name => ''), graphile_worker.add_job('huge', to_json(repeat('x', 16 << 20))),
		graphile_worker.add_job('flags', flags => array(select repeat('x', 500) || generate_series(1, 200)))`)
	retryAt := query[time.Time](d, `select run_at from graphile_worker.jobs where attempts = 1 and max_attempts = 2`)

	plan := d.plan(importer.Graphile(""))
	staying := map[string]int{
		"running": 1, "out of attempts": 1, "behind a running job in the same queue": 1, "with a run time past the year 9998": 1,
		"with a name or key that is empty or over 512 bytes": 2, "with a payload over 16 MiB": 1, "with metadata over 64 KiB": 1,
	}
	assert.Equal(t, staying, plan.Staying)
	assert.Zero(t, query[int](d, `select count(*) from pgwork.jobs`), "a plan changes nothing")
	assert.Equal(t, importer.Result{Moved: map[string]int{"full": 1, "flaky": 1, "line": 4}}, d.run(plan))
	again := d.plan(importer.Graphile(""))
	assert.Zero(t, again.Len())
	assert.Equal(t, staying, again.Staying)

	full := d.only("full")
	assert.Equal(t, time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC), full.RunAt.UTC())
	full.ID, full.RunAt, full.CreatedAt, full.Tick, full.FinishedAt = 0, time.Time{}, time.Time{}, time.Time{}, time.Time{}
	assert.Equal(t, &pgwork.JobInfo{
		Task: "full", State: pgwork.StateScheduled, MaxAttempts: 7, Priority: -3, Lane: "mail", Key: "key",
		Meta: map[string]string{"a": "true", "b": "true"}, RawPayload: json.RawMessage(payload),
	}, full)
	assert.Equal(t, d.only("full").ID, query[int64](d, `select pgwork.add_job('full', job_key => 'key')`), "the key is live")

	flaky := d.only("flaky")
	assert.Equal(t, 1, flaky.Attempt)
	assert.Equal(t, "boom", flaky.LastError)
	assert.True(t, retryAt.Equal(flaky.RunAt))

	var order []int
	require.NoError(t, d.WorkUntilIdle(d.ctx, nil, pgwork.Task[int]{Name: "line"}.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		order = append(order, job.Payload)
		return nil
	})))
	assert.Equal(t, []int{1, 2, 3, 4}, order, "as graphile-worker would have run them")
}

func TestImportNeverOverwritesANewerJob(t *testing.T) {
	t.Parallel()
	d := newGraphileDatabase(t)
	d.exec(`select graphile_worker.add_job('t', '"old"', 'line', job_key => 'taken'), graphile_worker.add_job('t', '"next"', 'line', job_key => 'free'),
		pgwork.add_job('t', '"new"', job_key => 'taken')`)
	assert.Equal(t, importer.Result{Moved: map[string]int{"t": 2}, Keyless: 1}, d.run(d.plan(importer.Graphile(""))))
	assert.Equal(t, []string{`"new" taken`, `"old"`, `"next" free`},
		query[[]string](d, `select array_agg(concat_ws(' ', payload, key) order by id) from pgwork.jobs`))
}

func TestImportPassesOverWhatChangedSinceThePlan(t *testing.T) {
	t.Parallel()
	d := newGraphileDatabase(t)
	d.exec(`select graphile_worker.add_job(task, job_key => task) from unnest('{slow,removed,locked,replaced}'::text[]) task`)
	plan := d.plan(importer.Graphile(""))

	d.start(d.graphile("graphile_worker", "work"))
	d.await(`select count(locked_at) = 1 from graphile_worker.jobs`)
	d.exec(`select graphile_worker.remove_job('removed'), graphile_worker.add_job('replaced', '"newer"', job_key => 'replaced')`)
	tx, err := d.pool.Begin(d.ctx)
	require.NoError(t, err)
	defer tx.Rollback(d.ctx)
	_, err = tx.Exec(d.ctx, `select graphile_worker.add_job('locked', '"newer"', job_key => 'locked')`)
	require.NoError(t, err)

	assert.Equal(t, importer.Result{Moved: map[string]int{"replaced": 1}, Missed: 3}, d.run(plan))
	require.NoError(t, tx.Commit(d.ctx))
	assert.Equal(t, importer.Result{Moved: map[string]int{"locked": 1}}, d.run(d.plan(importer.Graphile(""))))
	assert.Equal(t, `"newer"`, string(d.only("locked").RawPayload))
	assert.Equal(t, `"newer"`, string(d.only("replaced").RawPayload))
}

// The command is killed in its second batch, and then run twice at once beside a live worker.
func TestTheCommandSurvivesAKill(t *testing.T) {
	t.Parallel()
	const jobs, schema = 5000, `old "jobs"`
	program := filepath.Join(t.TempDir(), "pgwork")
	out, err := exec.CommandContext(t.Context(), "go", "-C", "../..", "build", "-o", program, "./cmd/pgwork").CombinedOutput()
	require.NoError(t, err, "%s", out)

	d := newDatabase(t)
	command := func(args ...string) *exec.Cmd {
		cmd := exec.CommandContext(d.ctx, program, append([]string{"import", "graphile-worker", "--from-schema", schema}, args...)...)
		cmd.Env = append(cmd.Environ(), "DATABASE_URL="+d.url)
		return cmd
	}
	require.NoError(t, d.graphile(schema, "migrate").Run())
	d.exec(`select "old ""jobs""".add_jobs(array(
		select ('quick', to_json(n), null, null, null, n, null, null)::"old ""jobs""".job_spec from generate_series(1, $1::int) n))`, jobs)
	const counts = `select array[(select count(*) from "old ""jobs""".jobs), (select count(*) from pgwork.jobs)]`

	out, err = command("--dry-run").Output()
	require.NoError(t, err)
	assert.Regexp(t, `quick +5000`, string(out))
	assert.Equal(t, []int{jobs, 0}, query[[]int](d, counts))

	tx, err := d.pool.Begin(d.ctx)
	require.NoError(t, err)
	defer tx.Rollback(d.ctx)
	_, err = tx.Exec(d.ctx, `select pgwork.add_job('quick', job_key => '1500')`)
	require.NoError(t, err)
	doomed := command()
	d.start(doomed)
	d.await(`select exists (select from pg_stat_activity where datname = current_database() and wait_event = 'transactionid')`)
	require.NoError(t, doomed.Process.Kill())
	require.NoError(t, tx.Rollback(d.ctx))
	d.await(`select not exists (select from pg_stat_activity where datname = current_database() and backend_xid is not null)`)
	assert.Equal(t, []int{jobs - 1000, 1000}, query[[]int](d, counts))

	var worked bytes.Buffer
	worker := d.graphile(schema, "work")
	worker.Stdout = &worked
	require.NoError(t, worker.Start())
	d.await(`select count(*) < 4000 from "old ""jobs""".jobs`)
	rival := command()
	require.NoError(t, rival.Start())
	require.NoError(t, command().Run())
	require.NoError(t, rival.Wait())
	d.await(`select count(*) = 0 from "old ""jobs""".jobs`)
	require.NoError(t, worker.Process.Kill())
	_ = worker.Wait() // it was killed

	out, err = command("--json").Output()
	require.NoError(t, err)
	assert.JSONEq(t, `{"dry_run": false, "moved": {}, "staying": {}, "without_key": 0, "missed": 0}`, string(out))

	all := query[[]int](d, `select array_agg(payload::text::int) from pgwork.jobs`)
	assert.Greater(t, len(all), 1000)
	for line := range strings.FieldsSeq(worked.String()) {
		n, err := strconv.Atoi(line)
		require.NoError(t, err)
		all = append(all, n)
	}
	assert.Equal(t, jobs, len(all), "each job either ran or moved")
	slices.Sort(all)
	assert.Equal(t, jobs, len(slices.Compact(all)))
}
