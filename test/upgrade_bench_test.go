package test

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/internal/pgtest"
)

// BenchmarkUpgrade takes the last release's schema with ten million jobs to this one, and adds a
// column, beside autovacuum, four of that release's workers and 450 enqueues a second. Run it with -benchtime 1x.
func BenchmarkUpgrade(b *testing.B) {
	last, next := buildLastRelease(b), trialRelease(b, 1, "")
	server, err := pgtest.Start(b.Context(), pgtest.Config{Durable: true, Settings: []string{
		"autovacuum_naptime=1", "autovacuum_vacuum_cost_delay=100", "max_wal_size=16GB",
	}})
	require.NoError(b, err)
	defer server.Close()
	root := pgtest.Pool(b, server.URL)
	run := func(statement string) {
		_, err := root.Exec(b.Context(), statement)
		require.NoError(b, err)
	}
	last.start(b, server.URL, "work").stop()
	run(`insert into pgwork.job (id, due_at, created_at, state, size, task, payload)
		select nextval('pgwork.job_id'), now(), now(), 'ready', 1, 'backlog', '0' from generate_series(1, 10000000)`)
	// A copy of a database starts with no statistics, so this makes the first enqueues call for a vacuum.
	run(`alter table pgwork.job set (autovacuum_vacuum_insert_threshold = 1, autovacuum_vacuum_insert_scale_factor = 0,
		autovacuum_vacuum_cost_limit = 200)`)
	run(`create table ledger (n int)`)
	run(`checkpoint`)

	for _, road := range slices.Sorted(maps.Keys(roads)) {
		b.Run(road, func(b *testing.B) {
			require.Equal(b, 1, b.N)
			root.Reset()
			run(`create database copy template postgres`)
			defer run(`drop database copy with (force)`)
			url := server.URL + "&dbname=copy"
			pool := pgtest.Pool(b, url)
			holds := func(query string) func() bool {
				return func() (yes bool) {
					require.NoError(b, pool.QueryRow(b.Context(), query).Scan(&yes))
					return yes
				}
			}
			var workers []*oldProcess
			for range 4 {
				workers = append(workers, last.start(b, url, "work"))
			}
			producer := last.start(b, url, "produce", "450")
			require.True(b, becomes(holds(`select exists (select from pg_stat_progress_vacuum
				where datname = 'copy' and relid = 'pgwork.job'::regclass)`)), "autovacuum runs")
			const file = `select pg_relation_filenode('pgwork.job')`
			var before uint32
			require.NoError(b, pool.QueryRow(b.Context(), file).Scan(&before))

			start := time.Now()
			require.NoError(b, roads[road](b, next, pool))
			b.ReportMetric(time.Since(start).Seconds(), "s/upgrade")

			require.True(b, holds(fmt.Sprint(file, " = ", before))(), "the table was not rewritten")
			var produced, longest float64
			_, err := fmt.Sscan(producer.stop(), &produced, &longest)
			require.NoError(b, err)
			b.ReportMetric(longest, "ms/longest-enqueue")
			b.ReportMetric(0, "ns/op")
			require.True(b, becomes(holds(fmt.Sprint(`select count(*) = `, produced, ` from ledger`))), "every job ran")
			for _, w := range workers {
				w.stop()
			}
		})
	}
}
