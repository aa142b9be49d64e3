package test

import (
	"context"
	"crypto/rand"
	"errors"
	"net/url"
	"slices"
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

// No setting of the server's, and no choice of driver, changes a result.

func TestOddServerSettings(t *testing.T) {
	t.Parallel()
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheStatement, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			f := openFixture(t, pgtest.Database(t), pgwork.Options{}, execMode(mode))
			database := queryOne[string](f, `select current_database()::text`)
			for _, setting := range []string{
				`datestyle = 'SQL, DMY'`, `intervalstyle = sql_standard`, `timezone = 'Asia/Kolkata'`, `array_nulls = off`,
				`extra_float_digits = -15`, `bytea_output = escape`, `transform_null_equals = on`, `quote_all_identifiers = on`,
				`backslash_quote = off`, `search_path = ''`, `row_security = off`,
			} {
				f.exec(`alter database ` + database + ` set ` + setting)
			}
			f.pool.Reset()
			w := takeTour(f.migrated()).listening()

			due := time.Date(2100, 1, 2, 3, 4, 5, 0, time.UTC)
			id := f.add(plainTask.With(0).At(due))
			require.NoError(t, f.LimitTask(f.ctx, f.pool, "batch", pgwork.Limit{Rate: 1, Per: 36 * time.Hour}))
			client := admin.New(f.Queue)
			detail, err := client.Detail(f.ctx, id)
			require.NoError(t, err)
			assert.True(t, detail.Job.RunAt.Equal(due))
			limits, err := client.Limits(f.ctx, admin.PageOptions{})
			require.NoError(t, err)
			assert.True(t, slices.ContainsFunc(limits.Items, func(l admin.Limit) bool { return l.Per == 36*time.Hour }), "%+v", limits)
			_, statsErr := client.Stats(f.ctx)
			_, historyErr := client.History(f.ctx, "", time.Hour)
			_, doctorErr := client.Doctor(f.ctx, nil)
			assert.NoError(t, errors.Join(statsErr, historyErr, doctorErr))
			w.stop()
			assert.NotContains(t, f.logs.String(), "database call failed")
			assert.Equal(t, "SQL, DMY", queryOne[string](f, `show datestyle`))
		})
	}
}

func TestTextSurvivesAnyEncoding(t *testing.T) {
	t.Parallel()
	const foreign, message = "é’🙂", "café isn’t open"
	for _, c := range []struct{ database, client, storedMessage string }{
		{"LATIN1", "", message},
		{"LATIN1", "UTF8", `café isn\u2019t open`},
		{"WIN1252", "UTF8", `caf\u00e9 isn\u2019t open`},
		{"UTF8", "LATIN1", `caf\u00e9 isn\u2019t open`},
	} {
		t.Run(c.database+" "+c.client, func(t *testing.T) {
			t.Parallel()
			root := openFixture(t, pgtest.Database(t), pgwork.Options{})
			u, err := url.Parse(root.url)
			require.NoError(t, err)
			u.Path = "encoded_" + strings.ToLower(rand.Text())
			root.exec(`create database ` + u.Path + ` template template0 locale 'C' encoding '` + c.database + `'`)
			t.Cleanup(func() {
				_, err := root.pool.Exec(context.Background(), `drop database `+u.Path+` with (force)`)
				assert.NoError(t, err)
			})
			psql := openFixture(t, u.String(), pgwork.Options{}, withSetting("client_encoding", "UTF8"))
			if c.client != "" {
				root.exec(`alter database ` + u.Path + ` set client_encoding = ` + c.client)
			}
			f := openFixture(t, u.String(), pgwork.Options{}).migrated()

			task, next := pgwork.Task[string]{Name: "t", Backoff: noBackoff}, pgwork.Task[string]{Name: "next"}
			psql.exec(`select pgwork.add_job('t', '"é"', flags => '{é}'), pgwork.add_job('next', '"é"')`)
			id := queryOne[int64](f, `select id from pgwork.jobs where task = 't'`)
			f.add(next.With("é"))
			follower, followed := recording(next)
			f.drain(pgwork.WorkOptions{}, follower, task.Handler(func(ctx context.Context, job *pgwork.Job[string]) error {
				assert.Equal(t, "é", job.Payload)
				assert.Contains(t, job.Meta, "é")
				step, err := pgwork.Step(ctx, job, "s", func(context.Context) (string, error) { return foreign, nil })
				if assert.NoError(t, err); job.Attempt == 1 {
					return errors.New(message)
				}
				job.Then(next.With(step))
				return job.SetResult(step)
			}))
			job := f.job(id)
			assert.Equal(t, []any{pgwork.StateSucceeded, 2, c.storedMessage}, []any{job.State, job.Attempt, job.LastError})
			assert.JSONEq(t, `"é"`, string(job.RawPayload))
			assert.JSONEq(t, `"`+foreign+`"`, string(job.Result))
			assert.ElementsMatch(t, []string{"é", "é", foreign}, payloadsOf(followed))
		})
	}
}

// foreignError is a server's error as lib/pq reports it: of a type that isn't pgx's.
type foreignError struct{ code string }

func (e *foreignError) Error() string    { return "pq: " + e.code }
func (e *foreignError) SQLState() string { return e.code }

type foreignDB struct{ pgwork.DB }

func (db foreignDB) QueryRow(ctx context.Context, sql string, args ...any) pgx.Row {
	return foreignRow{db.DB.QueryRow(ctx, sql, args...)}
}

type foreignRow struct{ pgx.Row }

func (r foreignRow) Scan(dest ...any) error {
	if err := r.Row.Scan(dest...); err != nil {
		return &foreignError{sqlStateOf(err)}
	}
	return nil
}

func TestMissingSchemaIsErrSchemaUnderAnyDriver(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{})
	_, err := f.Enqueue(f.ctx, foreignDB{f.pool}, plainTask.With(0))
	assert.ErrorIs(t, err, pgwork.ErrSchema)
}
