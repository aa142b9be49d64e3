// Command dashboard shows the dashboard on an imaginary shop's queue, with real workers running
// made-up jobs. It works in a database of its own, which it drops when interrupted.
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/dashboard"
	"github.com/pgwork/pgwork/examples/internal/scratch"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func main() {
	addr := flag.String("addr", "127.0.0.1:0", "where to listen; port 0 takes a free one")
	flag.Parse()
	scratch.Main(func(ctx context.Context) error {
		err := run(ctx, *addr, func(url string) { fmt.Printf("Open %s\nPress Ctrl-C to stop.\n", url) })
		if ctx.Err() != nil {
			return nil // Ctrl-C is how it ends
		}
		return err
	})
}

func run(ctx context.Context, addr string, ready func(url string)) error {
	return scratch.WithQueue(ctx, pgtest.Find, func(q *pgwork.Queue) error {
		// Jobs fail here on purpose, and the dashboard is the place to see it.
		q, err := pgwork.New(q.Pool(), &pgwork.Options{Logger: slog.New(slog.DiscardHandler)})
		if err != nil {
			return err
		}
		if err := seed(ctx, q); err != nil {
			return err
		}
		group, ctx := errgroup.WithContext(ctx)
		group.Go(func() error { return trade(ctx, q) })
		for _, w := range workers() {
			group.Go(func() error { return q.Work(ctx, &w.options, w.handlers...) })
		}
		group.Go(func() error { return serve(ctx, q, addr, ready) })
		return group.Wait()
	})
}

func serve(ctx context.Context, q *pgwork.Queue, addr string, ready func(url string)) error {
	secret := rand.Text()
	authorize, err := dashboard.Token(secret)
	if err != nil {
		return err
	}
	handler, err := dashboard.New(q, dashboard.Options{Authorize: authorize, Refresh: 2 * time.Second})
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", addr)
	if err != nil {
		return err
	}
	web := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { _ = web.Close() })
	ready(fmt.Sprintf("http://%s/?token=%s", listener.Addr(), secret))
	if err := web.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
