// Package soak runs a steady mixed load for a long time, with an old snapshot open for the middle
// third of it, and judges whether anything grows without end or fails to recover.
package soak

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"runtime"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

const (
	samples  = 30
	workers  = 2
	poolSize = 4
)

// Run soaks a cluster of its own for d, prints each sample as it is taken, and returns them all.
func Run(ctx context.Context, d time.Duration, out io.Writer) ([]Sample, error) {
	// Autovacuum comes once a sample, which in thirty minutes is PostgreSQL's default.
	naptime := fmt.Sprintf("autovacuum_naptime=%d", max(int((d/samples).Seconds()), 1))
	server, err := pgtest.Start(ctx, pgtest.Config{Durable: true, Settings: []string{naptime}})
	if err != nil {
		return nil, err
	}
	defer server.Close()
	pool, err := pgxpool.New(ctx, fmt.Sprintf("%s&pool_max_conns=%d", server.URL, poolSize))
	if err != nil {
		return nil, err
	}
	defer pool.Close()
	q, err := pgwork.New(pool, &pgwork.Options{Logger: slog.New(slog.DiscardHandler)})
	if err != nil {
		return nil, err
	}
	if err := q.Migrate(ctx); err != nil {
		return nil, err
	}

	l := &load{q: q}
	running, stop := context.WithCancel(ctx)
	defer stop()
	group, running := errgroup.WithContext(running)
	for range workers {
		group.Go(func() error { return l.work(running) })
	}
	group.Go(func() error { return l.produce(running) })
	taken, err := l.watch(running, server.URL, d/samples, out)
	stop()
	return taken, errors.Join(err, group.Wait())
}

// watch takes the samples, and holds the snapshot open during the middle third of them.
func (l *load) watch(ctx context.Context, dbURL string, interval time.Duration, out io.Writer) ([]Sample, error) {
	holder, err := pgx.Connect(ctx, dbURL)
	if err != nil {
		return nil, err
	}
	defer holder.Close(ctx)
	ticker := time.NewTicker(interval)
	defer ticker.Stop()
	fmt.Fprintln(out, header)
	var taken []Sample
	for i := range samples {
		switch i {
		case samples / 3:
			_, err = holder.Exec(ctx, "begin isolation level repeatable read; select count(*) from pgwork.jobs")
		case 2 * samples / 3:
			_, err = holder.Exec(ctx, "commit")
		}
		if err != nil {
			return taken, err
		}
		select {
		case <-ctx.Done():
			return taken, ctx.Err()
		case <-ticker.C:
		}
		s, err := l.sample(ctx, holder.PgConn().PID())
		if err != nil {
			return taken, err
		}
		s.At = time.Duration(i+1) * interval
		taken = append(taken, s)
		fmt.Fprintln(out, s)
	}
	return taken, nil
}

func (l *load) sample(ctx context.Context, holder uint32) (s Sample, err error) {
	s.Runs = l.runs.Swap(0)
	s.Pickup, s.SlowPickup = l.takePickups()
	runtime.GC()
	var mem runtime.MemStats
	runtime.ReadMemStats(&mem)
	s.Heap, s.Goroutines = int64(mem.HeapAlloc), int64(runtime.NumGoroutine())
	err = l.q.Pool().QueryRow(ctx, `
		select sessions.*, (select count(*) from pgwork.jobs), tables.*
		from (select count(*), bool_or(pid = $1 and backend_xmin is not null)
		      from pg_stat_activity where backend_type = 'client backend') sessions,
		     (select sum(pg_total_relation_size(relid))::bigint, sum(n_dead_tup)::bigint
		      from pg_stat_user_tables where schemaname = 'pgwork') tables`, holder).Scan(&s.Connections, &s.Snapshot, &s.Jobs, &s.Size, &s.DeadRows)
	return s, err
}
