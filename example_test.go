package pgwork_test

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

var greet = pgwork.Task[string]{Name: "greet"}

var greeter = greet.Handler(func(_ context.Context, job *pgwork.Job[string]) error {
	fmt.Println("hello,", job.Payload)
	return nil
})

// exampleQueue returns a queue in a new database. A program would open its own pool.
func exampleQueue() (ctx context.Context, q *pgwork.Queue, done func()) {
	ctx = context.Background()
	server := orPanic(pgtest.Find(ctx))
	url, drop, err := server.CreateDatabase(ctx)
	panicOn(err)
	q = orPanic(pgwork.New(orPanic(pgxpool.New(ctx, url)), nil))
	panicOn(q.Migrate(ctx))
	return ctx, q, func() {
		q.Pool().Close()
		panicOn(errors.Join(drop(), server.Close()))
	}
}

func panicOn(err error) {
	if err != nil {
		panic(err)
	}
}

func orPanic[V any](v V, err error) V {
	panicOn(err)
	return v
}

func ExampleQueue_Enqueue() {
	ctx, q, done := exampleQueue()
	defer done()

	tx := orPanic(q.Pool().Begin(ctx))
	orPanic(q.Enqueue(ctx, tx, greet.With("Ada")))
	panicOn(tx.Commit(ctx))

	tx = orPanic(q.Pool().Begin(ctx))
	orPanic(q.Enqueue(ctx, tx, greet.With("Bob")))
	panicOn(tx.Rollback(ctx))

	panicOn(q.WorkUntilIdle(ctx, nil, greeter))
	// Output: hello, Ada
}

func ExampleQueue_Work() {
	ctx, q, done := exampleQueue()
	defer done()

	ctx, stop := context.WithCancel(ctx) // a service uses signal.NotifyContext
	defer stop()
	opts := &pgwork.WorkOptions{Schedules: []pgwork.Schedule{{Name: "often", Cron: "@every 1s", Spec: greet.With("clock").Unique("tick")}}}
	panicOn(q.Work(ctx, opts, greet.Handler(func(_ context.Context, job *pgwork.Job[string]) error {
		fmt.Println("hello,", job.Payload)
		stop()
		return nil
	})))
	// Output: hello, clock
}

func ExampleSpec_Debounce() {
	ctx, q, done := exampleQueue()
	defer done()

	for _, name := range []string{"A", "Ad", "Ada"} {
		receipt := orPanic(q.Enqueue(ctx, q.Pool(), greet.With(name).Debounce("user:1")))
		fmt.Println("existing:", receipt.Existing)
	}
	panicOn(q.WorkUntilIdle(ctx, nil, greeter))
	// Output:
	// existing: false
	// existing: true
	// existing: true
	// hello, Ada
}

func ExampleSpec_Lane() {
	ctx, q, done := exampleQueue()
	defer done()

	orPanic(q.EnqueueMany(ctx, q.Pool(), []pgwork.Spec{greet.With("first").Lane("door"), greet.With("second").Lane("door")}))
	panicOn(q.WorkUntilIdle(ctx, nil, greeter))
	// Output:
	// hello, first
	// hello, second
}

func ExampleQueue_LimitTask() {
	ctx, q, done := exampleQueue()
	defer done()

	panicOn(q.LimitTask(ctx, q.Pool(), greet.Name, pgwork.Limit{Rate: 1, Per: time.Hour}))
	receipts := orPanic(q.EnqueueMany(ctx, q.Pool(), []pgwork.Spec{greet.With("Ada"), greet.With("Bob")}))
	panicOn(q.WorkUntilIdle(ctx, nil, greeter))
	fmt.Println("Bob's job is", orPanic(q.Get(ctx, receipts[1].ID)).State)
	// Output:
	// hello, Ada
	// Bob's job is ready
}

func ExampleJob_Complete() {
	ctx, q, done := exampleQueue()
	defer done()

	orPanic(q.Pool().Exec(ctx, `create table greeted (name text)`))
	orPanic(q.Enqueue(ctx, q.Pool(), greet.With("Ada")))
	panicOn(q.WorkUntilIdle(ctx, nil, greet.Handler(func(ctx context.Context, job *pgwork.Job[string]) error {
		return pgx.BeginFunc(ctx, q.Pool(), func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, `insert into greeted values ($1)`, job.Payload); err != nil {
				return err
			}
			return job.Complete(ctx, tx)
		})
	})))

	var names []string
	panicOn(q.Pool().QueryRow(ctx, `select array_agg(name) from greeted`).Scan(&names))
	fmt.Println(names)
	// Output: [Ada]
}

func ExampleStep() {
	ctx, q, done := exampleQueue()
	defer done()

	order := pgwork.Task[int]{Name: "order", Backoff: func(int) time.Duration { return 0 }}
	orPanic(q.Enqueue(ctx, q.Pool(), order.With(7)))
	panicOn(q.WorkUntilIdle(ctx, nil, order.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		charge, err := pgwork.Step(ctx, job, "charge", func(context.Context) (string, error) {
			fmt.Println("charging")
			return "ch_1", nil
		})
		if err != nil {
			return err
		}
		if job.Attempt == 1 {
			return errors.New("the warehouse is busy")
		}
		fmt.Println("attempt", job.Attempt, "ships for", charge)
		return nil
	})))
	// Output:
	// charging
	// attempt 2 ships for ch_1
}
