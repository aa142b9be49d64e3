// Command outbox stages events in the application's transaction, relays them in batches to a Redis
// stream, and reads them with a consumer group that drops repeats. Events may arrive out of order.
package main

import (
	"context"
	"fmt"
	"os"

	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func main() {
	const orders = 20_000
	scratch.Main(func(ctx context.Context) error {
		return withServers(ctx, func(q *pgwork.Queue, _ *redisServer, r *reader) error {
			if err := placeOrders(ctx, q, orders); err != nil {
				return err
			}
			fmt.Printf("Committed %d orders, each with its event\n", orders)
			if err := deliver(ctx, q, r, orders); err != nil {
				return err
			}
			fmt.Printf("The reader stored %d events from Redis, and dropped %d repeats\n", r.stored, r.repeats)
			return nil
		})
	})
}

// deliver relays and reads until the reader has that many events.
func deliver(ctx context.Context, q *pgwork.Queue, r *reader, events int) error {
	both, ctx := errgroup.WithContext(ctx)
	relaying, stop := context.WithCancel(ctx)
	both.Go(func() error { return q.Work(relaying, nil, publish.BatchHandler(batchSize, relay(r.client))) })
	both.Go(func() error {
		defer stop()
		return r.readUntil(ctx, events)
	})
	return both.Wait()
}

func withServers(ctx context.Context, use func(*pgwork.Queue, *redisServer, *reader) error) error {
	dir, err := os.MkdirTemp("", "outbox-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	server := &redisServer{dir: dir}
	if err := server.start(ctx); err != nil {
		return err
	}
	defer server.kill()
	client := connect(server.socket())
	defer client.Close()
	if err := client.XGroupCreateMkStream(ctx, stream, group, "0").Err(); err != nil {
		return err
	}
	return scratch.WithQueue(ctx, pgtest.Find, func(q *pgwork.Queue) error {
		if _, err := q.Pool().Exec(ctx, tables); err != nil {
			return err
		}
		return use(q, server, &reader{name: "reader-1", client: client, db: q.Pool()})
	})
}
