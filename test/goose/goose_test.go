// Package goose checks the printed script with the migration tool of that name.
package goose

import (
	"os/exec"
	"testing"
	"testing/fstest"

	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestGooseRunsThePrintedScriptAmongAnApplicationsMigrations(t *testing.T) {
	printer := exec.CommandContext(t.Context(), "go", "-C", "../..", "run", "./cmd/pgwork", "migrate", "--sql", "--format", "goose")
	printer.Stderr = t.Output()
	script, err := printer.Output()
	require.NoError(t, err)

	pool := pgtest.Pool(t, pgtest.Database(t))
	db := stdlib.OpenDBFromPool(pool)
	defer db.Close()
	tool, err := goose.NewProvider(goose.DialectPostgres, db, fstest.MapFS{
		"1_task.sql":         {Data: []byte("-- +goose Up\ncreate table task (title text);\n")},
		"2_pgwork.sql":       {Data: script},
		"3_pgwork_again.sql": {Data: script},
		"4_first_task.sql":   {Data: []byte("-- +goose Up\ninsert into task (title) values (pgwork.add_job('mail'));\n")},
	})
	require.NoError(t, err)
	applied, err := tool.Up(t.Context())
	require.NoError(t, err)
	require.Len(t, applied, 4)

	q, err := pgwork.New(pool, nil)
	require.NoError(t, err)
	job, err := q.Get(t.Context(), 1)
	require.NoError(t, err)
	require.Equal(t, "mail", job.Task)
}
