// Command billing runs a month's billing: a schedule in each customer's zone fans out to invoices,
// each is charged in steps, and a summary follows once all have finished.
package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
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
	scratch.Main(func(ctx context.Context) error {
		return scratch.WithQueue(ctx, pgtest.Find, func(q *pgwork.Queue) error {
			summaries, err := run(ctx, q, &services{})
			for _, summary := range summaries {
				fmt.Println(summary)
			}
			return err
		})
	})
}

// run bills every customer for this month, and returns the summaries.
func run(ctx context.Context, q *pgwork.Queue, outside *services) ([]string, error) {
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
	err := q.Work(working, nil, b.handlers()...)
	slices.Sort(summaries)
	return summaries, errors.Join(err, ctx.Err())
}

func setUp(ctx context.Context, b *biller) error {
	pool := b.q.Pool()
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
