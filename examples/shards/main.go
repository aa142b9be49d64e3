// Command shards keeps a queue on each of three PostgreSQL servers, routes tenants by key, and works
// them all in one process. A tenant's rows and jobs share a server, so they still share a transaction.
package main

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"log"
	"os"
	"sync/atomic"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
	"github.com/pgwork/pgwork/internal/pgtest"
)

type order struct{ Tenant string }

var ship = pgwork.Task[order]{Name: "ship"}

var tenants = []string{"acme", "birch", "cobalt", "delta", "ember", "fjord", "garnet", "heron"}

type shards []*pgwork.Queue

// of returns a tenant's queue. Changing the number of shards moves tenants: a service that expects
// to grow keeps the assignment in a table instead.
func (s shards) of(tenant string) *pgwork.Queue {
	sum := sha256.Sum256([]byte(tenant))
	return s[binary.BigEndian.Uint64(sum[:])%uint64(len(s))]
}

func (s shards) place(ctx context.Context, o order) error {
	q := s.of(o.Tenant)
	return pgx.BeginFunc(ctx, q.Pool(), func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `insert into orders (tenant) values ($1)`, o.Tenant); err != nil {
			return err
		}
		_, err := q.Enqueue(ctx, tx, ship.With(o).Group(o.Tenant))
		return err
	})
}

// work runs a worker for each shard until ctx ends. One whose server is down waits for it, and holds
// up no other. Ids, keys, lanes and limits each belong to one shard.
func (s shards) work(ctx context.Context, shipped func(shard int, o order)) error {
	workers, ctx := errgroup.WithContext(ctx)
	for i, q := range s {
		workers.Go(func() error {
			return q.Work(ctx, nil, ship.Handler(func(_ context.Context, job *pgwork.Job[order]) error {
				shipped(i, job.Payload)
				return nil
			}))
		})
	}
	return workers.Wait()
}

// withShards starts n more servers, and calls use with the queues of all.
func withShards(ctx context.Context, n int, started shards, use func(shards) error) error {
	if n == 0 {
		return use(started)
	}
	start := func(ctx context.Context) (*pgtest.Server, error) { return pgtest.Start(ctx, pgtest.Config{}) }
	return scratch.WithQueue(ctx, start, func(q *pgwork.Queue) error {
		if _, err := q.Pool().Exec(ctx, `create table orders (id bigint generated always as identity primary key, tenant text not null)`); err != nil {
			return err
		}
		return withShards(ctx, n-1, append(started, q), use)
	})
}

// demo places an order for each tenant, and works until all have shipped.
func demo(ctx context.Context, s shards, out *log.Logger) error {
	for _, tenant := range tenants {
		if err := s.place(ctx, order{tenant}); err != nil {
			return fmt.Errorf("ordering for %s: %w", tenant, err)
		}
	}
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	var shipments atomic.Int64
	return s.work(ctx, func(shard int, o order) {
		out.Printf("shard %d ships for %s", shard, o.Tenant)
		if shipments.Add(1) == int64(len(tenants)) {
			stop()
		}
	})
}

func main() {
	scratch.Main(func(ctx context.Context) error {
		return withShards(ctx, 3, nil, func(s shards) error { return demo(ctx, s, log.New(os.Stdout, "", 0)) })
	})
}
