// Package bigqueue makes a very large queue quickly, for benchmarks of what reads it.
//
// Of its jobs, in id order, half have finished (1% of all are dead), 15% are scheduled, 5% wait in
// lanes of ten, and 30% are ready, of which ten workers hold 1,000. The tasks are task_0 to task_19.
// There is a schedule for every 100 jobs, 1,000 limits, and a day of activity.
package bigqueue

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"os"
	"strconv"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

//go:embed fill.sql
var fillSQL string

// New returns a filled queue, and how many jobs it has: PGWORK_BENCH_JOBS, or 10 million. It is on a
// cluster of its own, with durable commits, which ends with tb.
func New(tb testing.TB) (*pgwork.Queue, int) {
	tb.Helper()
	jobs, err := strconv.Atoi(cmp.Or(os.Getenv("PGWORK_BENCH_JOBS"), "10000000"))
	require.NoError(tb, err, "PGWORK_BENCH_JOBS")
	server, err := pgtest.Start(tb.Context(), pgtest.Config{Durable: true, Settings: []string{"max_wal_size=4GB"}})
	require.NoError(tb, err)
	tb.Cleanup(func() { require.NoError(tb, server.Close()) })
	q, err := pgwork.New(pgtest.Pool(tb, server.URL), nil)
	require.NoError(tb, err)
	require.NoError(tb, Fill(tb.Context(), q, jobs))
	_, err = q.Pool().Exec(tb.Context(), "checkpoint")
	require.NoError(tb, err)
	return q, jobs
}

// Fill migrates an empty queue and fills it. It leaves the planner's statistics wrong.
func Fill(ctx context.Context, q *pgwork.Queue, jobs int) error {
	if err := q.Migrate(ctx); err != nil {
		return err
	}
	schema := pgx.Identifier{q.Schema()}.Sanitize()
	_, err := q.Pool().Exec(ctx, fmt.Sprintf(
		"set local search_path = %s; set local bigqueue.jobs = %d; set local maintenance_work_mem = '1GB'; %s", schema, jobs, fillSQL))
	if err == nil {
		_, err = q.Pool().Exec(ctx, "vacuum "+schema+".job")
	}
	return err
}
