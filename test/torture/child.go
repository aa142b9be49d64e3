package torture

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math/rand/v2"
	"os"
	"os/signal"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/test/torture/history"
)

const configVariable = "PGWORK_TORTURE_ORDERS"

// txTimeout bounds each transaction of a producer or a handler.
const txTimeout = 5 * time.Second

type role string

const (
	producer role = "producer"
	worker   role = "worker"
	// A quick worker has no slow handlers, so it claims far ahead and loses many jobs in a crash.
	quickWorker role = "quick-worker"
)

// childConfig tells a child process its role and where the database is.
type childConfig struct {
	Role           role
	Node           string
	Process        int64
	Seed           uint64
	Dir            string
	URL, ListenURL string
	Rate           int64 // of the crowd and bulk jobs together, in jobs a second
}

// child is a producer or a worker.
type child struct {
	childConfig
	q   *pgwork.Queue
	log *history.Log
}

// RunIfChild turns this process into a producer or a worker, and never returns, if [Run] started it.
// A program that calls Run calls this first.
func RunIfChild() {
	text := os.Getenv(configVariable)
	if text == "" {
		return
	}
	go func() { // the pipe closes however the parent ends
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	if err := runChild(text); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
	os.Exit(0)
}

func runChild(text string) (err error) {
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	defer stop()
	c := &child{}
	if err := json.Unmarshal([]byte(text), &c.childConfig); err != nil {
		return err
	}
	if c.log, err = history.Create(c.Dir, c.Process); err != nil {
		return err
	}
	pool, err := pgxpool.New(ctx, c.URL)
	if err != nil {
		return err
	}
	if c.q, err = pgwork.New(pool, &pgwork.Options{Logger: c.logger()}); err != nil {
		return err
	}
	if c.Role == producer {
		c.produce(ctx)
		return nil
	}
	return c.work(ctx)
}

// logger looks at every error that the queue logs.
func (c *child) logger() *slog.Logger {
	return slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{ReplaceAttr: func(_ []string, a slog.Attr) slog.Attr {
		if err, ok := a.Value.Any().(error); ok {
			c.noteTrouble(err)
		}
		return a
	}}))
}

// faultStates start the SQLSTATEs that faults cause: a lost connection, a server that stops or
// starts, a transaction that stood idle, and a worker's refusal to wait for a lock.
var faultStates = []string{"08", "57", "25P03", "55P03"}

// noteTrouble records an error that is a refusal by the queue or by the server, such as a deadlock.
func (c *child) noteTrouble(err error) {
	state := sqlState(err)
	expected := slices.ContainsFunc(faultStates, func(prefix string) bool { return strings.HasPrefix(state, prefix) })
	if state != "" && !expected || errors.Is(err, pgwork.ErrInvalid) || errors.Is(err, pgwork.ErrSchema) {
		c.log.Add(history.Event{Kind: history.Trouble, Text: err.Error()})
	}
}

// commitOrAbandon commits, and sometimes stops waiting for the reply, which leaves the outcome unknown.
func commitOrAbandon(ctx context.Context, tx pgx.Tx) error {
	if rand.N(40) != 0 {
		return tx.Commit(ctx)
	}
	ctx, cancel := context.WithTimeout(ctx, rand.N(200*time.Microsecond))
	defer cancel()
	return tx.Commit(ctx)
}

func sqlState(err error) string {
	if pgErr, ok := errors.AsType[*pgconn.PgError](err); ok {
		return pgErr.Code
	}
	return ""
}
