// Package pgworktest helps to test code that enqueues or handles jobs, on real PostgreSQL.
//
// [New] or [Open] gives a test a queue in a schema of its own. [RequireEnqueued] checks what was
// enqueued, [Queue.Run] runs one job as a worker would, and [Queue.Advance] and [Queue.MakeDue]
// stand in for waiting. Each ends the test with t.Fatal if it can't do its work.
package pgworktest

import (
	"cmp"
	"context"
	"crypto/rand"
	"log/slog"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/store"
)

// Queue is a migrated queue that belongs to one test. Give the embedded one to the code under test.
type Queue struct {
	*pgwork.Queue
}

// New creates a queue in a new schema of the pool's database, and drops that schema when the test
// ends. The schema has a random name, unless opts names one that doesn't exist yet. The logger
// defaults to the test's output. The pool must stay open until the test's clean-ups have run.
func New(t testing.TB, pool *pgxpool.Pool, opts *pgwork.Options) *Queue {
	t.Helper()
	o := *cmp.Or(opts, &pgwork.Options{})
	o.Schema = cmp.Or(o.Schema, "pgwork_test_"+strings.ToLower(rand.Text()))
	o.Logger = cmp.Or(o.Logger, slog.New(slog.NewTextHandler(t.Output(), nil)))
	o.Middleware = append([]pgwork.Middleware{{Run: observeRun}}, o.Middleware...)
	q, err := pgwork.New(pool, &o)
	check(t, "making the queue", err)

	// Creating it here proves that the schema to be dropped is nobody else's.
	schema := pgx.Identifier{o.Schema}.Sanitize()
	_, err = pool.Exec(t.Context(), "create schema "+schema)
	check(t, "creating a fresh schema", err)
	t.Cleanup(func() {
		// A transaction that the test left open would otherwise hang it.
		if _, err := pool.Exec(context.Background(), "set local lock_timeout = '10s'; drop schema "+schema+" cascade"); err != nil {
			t.Errorf("pgworktest: dropping schema %s (is a transaction still open, or the pool closed?): %v", schema, err)
		}
	})
	check(t, "migrating", q.Migrate(t.Context()))
	return &Queue{q}
}

// Open is like [New], with a pool of its own on databaseURL that closes when the test ends. It
// refuses an empty URL, which is usually an environment variable that was not set.
func Open(t testing.TB, databaseURL string, opts *pgwork.Options) *Queue {
	t.Helper()
	if databaseURL == "" {
		t.Fatalf("pgworktest: the database URL is empty")
	}
	pool, err := pgxpool.New(context.Background(), databaseURL)
	check(t, "reading the database URL", err)
	t.Cleanup(pool.Close)
	return New(t, pool, opts)
}

func (q *Queue) sql(statement string) string { return store.Schema(q.Schema()).SQL(statement) }

func check(t testing.TB, doing string, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("pgworktest: %s: %v", doing, err)
	}
}
