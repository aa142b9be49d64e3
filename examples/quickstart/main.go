// Command quickstart shows a sign-up and its email job in one transaction, a rollback that leaves
// no job, a failure that is retried, and a clean stop.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
	"github.com/pgwork/pgwork/internal/pgtest"
)

type email struct{ To string }

var sendWelcome = pgwork.Task[email]{
	Name:    "send_welcome",
	Backoff: func(int) time.Duration { return 500 * time.Millisecond },
}

var errDeclined = errors.New("the card was declined")

func main() {
	scratch.Main(func(ctx context.Context) error { return run(ctx, log.New(os.Stdout, "", 0)) })
}

func run(ctx context.Context, out *log.Logger) error {
	return scratch.WithQueue(ctx, pgtest.Find, func(q *pgwork.Queue) error {
		if _, err := q.Pool().Exec(ctx, `create table users (email text primary key)`); err != nil {
			return err
		}
		if err := signUp(ctx, q, "ada@example.com", nil); err != nil {
			return err
		}
		if err := report(ctx, q, out, "Ada's sign-up commits"); err != nil {
			return err
		}
		if err := signUp(ctx, q, "bob@example.com", errDeclined); !errors.Is(err, errDeclined) {
			return err
		}
		if err := report(ctx, q, out, "Bob's sign-up rolls back"); err != nil {
			return err
		}
		if err := work(ctx, q, out); err != nil {
			return err
		}
		return report(ctx, q, out, "The worker has stopped")
	})
}

// signUp adds a user and the job that welcomes them, and keeps neither if the payment failed.
func signUp(ctx context.Context, q *pgwork.Queue, address string, payment error) error {
	return pgx.BeginFunc(ctx, q.Pool(), func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `insert into users values ($1)`, address); err != nil {
			return err
		}
		if _, err := q.Enqueue(ctx, tx, sendWelcome.With(email{To: address})); err != nil {
			return err
		}
		return payment
	})
}

func work(ctx context.Context, q *pgwork.Queue, out *log.Logger) error {
	working, stop := context.WithCancel(ctx)
	defer stop()
	return q.Work(working, nil, sendWelcome.Handler(func(ctx context.Context, job *pgwork.Job[email]) error {
		if job.Attempt == 1 {
			out.Printf("Attempt 1 to mail %s fails", job.Payload.To)
			return errors.New("the mail server is busy")
		}
		out.Printf("The worker is told to stop during attempt %d", job.Attempt)
		stop() // as SIGTERM would: this handler keeps its context, and Work waits for it
		out.Printf("Attempt %d mails %s", job.Attempt, job.Payload.To)
		return ctx.Err()
	}))
}

func report(ctx context.Context, q *pgwork.Queue, out *log.Logger, event string) error {
	var users, jobs int
	err := q.Pool().QueryRow(ctx, `select (select count(*) from users), (select count(*) from pgwork.jobs)`).Scan(&users, &jobs)
	if err != nil {
		return fmt.Errorf("counting: %w", err)
	}
	out.Printf("%s: users %d, jobs %d", event, users, jobs)
	return nil
}
