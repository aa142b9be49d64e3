// Command billing runs a month's billing: a schedule in each customer's zone fans out to invoices,
// each is charged in steps, and a summary follows once all have finished.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"os/signal"
	"slices"
	"sync"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

var customers = []customer{{"kiwi", "Pacific/Auckland"}, {"poppy", "America/Los_Angeles"}}

const subscriptions = `insert into subscriptions values
	('kiwi', 'hosting', 4900, 'valid'), ('kiwi', 'backups', 950, 'valid'),
	('poppy', 'hosting', 4900, 'valid'), ('poppy', 'mail', 1200, 'valid'), ('poppy', 'support', 9900, 'expired')`

// rewind makes it as if the customers had signed up last month, which spares the wait for the next
// one. The table is private: an application leaves it alone.
const rewind = `update pgwork.schedule set next_at = date_trunc('month', now(), zone)`

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	summaries, err := run(ctx, &services{})
	if err != nil {
		log.Fatal(err)
	}
	for _, summary := range summaries {
		fmt.Println(summary)
	}
}

// run bills every customer for this month, and returns the summaries.
func run(ctx context.Context, outside *services) ([]string, error) {
	server, err := pgtest.Find(ctx)
	if err != nil {
		return nil, err
	}
	defer server.Close()
	url, drop, err := server.CreateDatabase(ctx)
	if err != nil {
		return nil, err
	}
	defer func() { _ = drop() }()
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return nil, err
	}
	defer pool.Close()
	q, err := pgwork.New(pool, nil)
	if err != nil {
		return nil, err
	}

	working, finish := context.WithCancel(ctx)
	defer finish()
	var mu sync.Mutex
	var summaries []string
	b := &biller{q: q, services: outside, report: func(summary string) {
		mu.Lock()
		defer mu.Unlock()
		if summaries = append(summaries, summary); len(summaries) == len(customers) {
			finish()
		}
	}}
	if err := setUp(ctx, b); err != nil {
		return nil, err
	}
	err = q.Work(working, nil, b.handlers()...)
	slices.Sort(summaries)
	return summaries, errors.Join(err, ctx.Err())
}

func setUp(ctx context.Context, b *biller) error {
	pool := b.q.Pool()
	if err := b.q.Migrate(ctx); err != nil {
		return err
	}
	if _, err := pool.Exec(ctx, tables+";"+subscriptions); err != nil {
		return err
	}
	for _, c := range customers {
		if err := b.signUp(ctx, pool, c); err != nil {
			return err
		}
	}
	_, err := pool.Exec(ctx, rewind)
	return err
}
