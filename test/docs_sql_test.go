package test

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestTheManualsGrantsAndSQLWork(t *testing.T) {
	t.Parallel()
	ctx, url := t.Context(), pgtest.Cluster(t).URL // roles belong to a whole cluster
	as := func(role string) *pgwork.Queue {
		q, err := pgwork.New(pgtest.Pool(t, url, func(c *pgxpool.Config) { c.ConnConfig.User = role }), nil)
		require.NoError(t, err)
		return q
	}
	run := func(q *pgwork.Queue, sql string) {
		_, err := q.Pool().Exec(ctx, sql)
		require.NoError(t, err, sql)
	}
	root, owner, producer, worker, operator := as("postgres"), as("queue_owner"), as("producer"), as("worker"), as("operator")
	run(root, `create user queue_owner; create user producer; create user worker; create user operator`)
	grants := fencedBlocks(readPage(t, "docs/production.md"), "sql")
	run(root, grants[0].code)
	require.NoError(t, owner.Migrate(ctx))
	run(owner, grants[1].code)

	for _, block := range fencedBlocks(readPage(t, "docs/sql.md"), "sql") {
		run(root, block.code)
	}
	rows, _ := operator.Pool().Query(ctx, `select task from pgwork.jobs order by id`)
	tasks, err := pgx.CollectRows(rows, pgx.RowTo[string])
	require.NoError(t, err)
	assert.Equal(t, []string{"send_email", "resize", "resize", "resize", "reindex"}, tasks)

	task := pgwork.Task[int]{Name: "granted", MaxAttempts: 1}
	receipt, err := producer.Enqueue(ctx, producer.Pool(), task.With(1))
	require.NoError(t, err)
	require.NoError(t, worker.WorkUntilIdle(ctx, nil, task.Handler(func(context.Context, *pgwork.Job[int]) error { return assert.AnError })))
	retried, err := admin.New(operator).Retry(ctx, admin.Filter{States: []pgwork.State{pgwork.StateDead}})
	require.NoError(t, err)
	assert.EqualValues(t, 1, retried)
	require.NoError(t, producer.Cancel(ctx, producer.Pool(), receipt.ID))
	job, err := producer.Wait(ctx, receipt.ID)
	require.NoError(t, err)
	assert.Equal(t, pgwork.StateCanceled, job.State)

	run(owner, `create function pgwork.added_later() returns int return 1; revoke all on function pgwork.added_later from public`)
	run(worker, `select pgwork.added_later()`)
	_, err = producer.Pool().Exec(ctx, `select pgwork.added_later()`)
	assert.ErrorContains(t, err, "permission denied")
}
