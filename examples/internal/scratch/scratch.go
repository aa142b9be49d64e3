// Package scratch gives an example a queue in a database that is thrown away afterwards.
package scratch

import (
	"context"
	"log"
	"os"
	"os/signal"
	"syscall"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// Main calls run with a context that Ctrl-C ends, and exits with its error.
func Main(run func(context.Context) error) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

// WithQueue calls use with a queue in a new database, on the server that start returns.
func WithQueue(ctx context.Context, start func(context.Context) (*pgtest.Server, error), use func(*pgwork.Queue) error) error {
	server, err := start(ctx)
	if err != nil {
		return err
	}
	defer server.Close()
	url, drop, err := server.CreateDatabase(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = drop() }()
	q, err := Open(ctx, url)
	if err != nil {
		return err
	}
	defer q.Pool().Close()
	return use(q)
}

// Open returns the migrated queue of a database. The caller closes its pool.
func Open(ctx context.Context, url string) (*pgwork.Queue, error) {
	pool, err := pgxpool.New(ctx, url)
	if err != nil {
		return nil, err
	}
	q, err := pgwork.New(pool, nil)
	if err == nil {
		err = q.Migrate(ctx)
	}
	if err != nil {
		pool.Close()
		return nil, err
	}
	return q, nil
}
