package admin_test

import (
	"net/url"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func withParam(t *testing.T, dbURL, name, value string) string {
	u := must(url.Parse(dbURL))(t)
	query := u.Query()
	query.Set(name, value)
	u.RawQuery = query.Encode()
	return u.String()
}

// problems returns what the doctor finds, by the name of the check.
func (f fixture) problems(opts *admin.DoctorOptions) map[string][]admin.Problem {
	f.t.Helper()
	found := map[string][]admin.Problem{}
	for _, check := range must(f.Doctor(f.ctx, opts))(f.t) {
		if len(check.Problems) > 0 {
			found[check.Name] = check.Problems
		}
	}
	return found
}

// finds asserts that a check has one problem, and returns the statement in its cure, if there is one.
func (f fixture) finds(opts *admin.DoctorOptions, check, cause, cure string) (sql string) {
	f.t.Helper()
	problems := f.problems(opts)[check]
	require.Len(f.t, problems, 1, check)
	assert.Contains(f.t, problems[0].Cause, cause)
	assert.Contains(f.t, problems[0].Cure, cure)
	_, sql, _ = strings.Cut(problems[0].Cure, ": ")
	return sql
}

func TestDoctorOnTheSchema(t *testing.T) {
	t.Parallel()
	f := connect(t, pgtest.Database(t))
	f.finds(nil, "schema", "holds no queue", "pgwork migrate")
	_, err := f.Stats(f.ctx)
	assert.ErrorIs(t, err, pgwork.ErrSchema)

	require.NoError(t, f.q.Migrate(f.ctx))
	assert.Empty(t, f.problems(nil)["schema"])
	f.exec("create or replace function " + quotedSchema + `.schema_version(out version integer, out oldest_client integer)
		language sql as 'select 99, 99'`)
	f.finds(nil, "schema", "version 99", "upgrade")
}

func TestDoctorOnWaitingJobs(t *testing.T) {
	f := setup(t)
	f.hold(slow.With(""))
	f.add(slow.With(""))
	f.add(mail.With("").Delay(time.Hour))
	assert.Empty(t, f.problems(nil)["workers"])
	require.NoError(t, f.Pause(f.ctx, "slow"))
	f.finds(nil, "workers", `"slow" is paused`, "pgwork resume")
	require.NoError(t, f.Resume(f.ctx, "slow"))
	f.addMany(2, resize.With(""))
	f.finds(nil, "workers", `no live worker handles task "resize" (jobs waiting: 2)`, "start a worker")
}

func TestDoctorOnListen(t *testing.T) {
	f := setup(t)
	pooled := connect(t, withParam(t, pgtest.PgBouncer(t, f.url), "default_query_exec_mode", "exec"))
	pooled.finds(nil, "listen", "delivers nothing", "ListenPool")
	connect(t, withParam(t, f.url, "pgwork.notify", "off")).finds(nil, "listen", "is off", "reset pgwork.notify")
}

// Each cure is run as printed, and must leave the server healthy for the next case.
func TestDoctorOnTheServer(t *testing.T) {
	t.Parallel()
	f := migrated(t, pgtest.Cluster(t, "max_prepared_transactions=1", "wal_level=replica", "autovacuum_naptime=1h").URL)
	assert.Len(t, must(f.Doctor(f.ctx, nil))(t), 7)
	require.Empty(t, f.problems(nil))
	strict := &admin.DoctorOptions{SnapshotAge: time.Microsecond}
	cure := func(sql string) {
		t.Helper()
		f.exec(sql)
		f.eventually("cured by "+sql, func() bool { return len(f.problems(strict)) == 0 })
	}

	conn := must(pgx.Connect(f.ctx, f.url))(t)
	defer conn.Close(f.ctx)
	must(conn.Exec(f.ctx, "begin isolation level repeatable read; select 1"))(t)
	assert.Empty(t, f.problems(nil))
	cure(f.finds(strict, "snapshots", "has held a snapshot", "pg_terminate_backend"))

	f.exec("begin; prepare transaction 'it''s'")
	cure(f.finds(strict, "snapshots", "prepared transaction", "rollback prepared"))

	f.exec("create table " + quotedSchema + ".churn as select generate_series(0, 100000)")
	f.exec("delete from " + quotedSchema + ".churn")
	f.q.Pool().Reset() // a session reports its counts when it ends
	f.eventually("dead rows are counted", func() bool { return len(f.problems(strict)["bloat"]) > 0 })
	cure(f.finds(strict, "bloat", "churn has 100001 dead rows", "vacuum"))

	f.exec("create role operator login connection limit 5")
	operator := connect(t, withParam(t, f.url, "user", "operator"))
	operator.finds(nil, "connections", "of 5 connections are free", "the role's connection limit")
	f.exec("alter role operator connection limit -1")
	lacks := operator.problems(nil)["grants"]
	require.Len(t, lacks, 3)
	_, err := operator.Stats(f.ctx)
	assert.ErrorContains(t, err, "lacks a grant")
	for _, lack := range lacks {
		_, grant, _ := strings.Cut(lack.Cure, ": ")
		f.exec(grant)
	}
	assert.Empty(t, operator.problems(nil))

	// Those grants are all that an operator needs.
	id := operator.add(mail.With(""))
	require.NoError(t, operator.Pause(f.ctx, "mail"))
	must(operator.Detail(f.ctx, id))(t)
	assert.EqualValues(t, 1, must(operator.Cancel(f.ctx, allMail))(t))
	assert.EqualValues(t, 1, must(operator.Retry(f.ctx, allMail))(t))
	assert.EqualValues(t, 1, must(operator.Delete(f.ctx, allMail))(t))
}
