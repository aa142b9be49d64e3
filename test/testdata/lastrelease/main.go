// This program is built inside a checkout of the last release, for the tests of upgrades.
//
//	lastrelease URL seed          installs the schema, and leaves a job in every state
//	lastrelease URL work          works the task "load"
//	lastrelease URL produce RATE  enqueues for it, so many jobs a second
//
// Each prints "started", and runs until its standard input closes.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork"
)

var (
	background = context.Background()
	load       = pgwork.Task[int64]{Name: "load", Backoff: func(int) time.Duration { return 0 }}
	still      = pgwork.Task[string]{Name: "still", Keep: time.Hour, Backoff: func(int) time.Duration { return time.Hour }}
)

func main() {
	ctx, stop := context.WithCancel(background)
	go func() {
		_, _ = io.Copy(io.Discard, os.Stdin)
		stop()
	}()
	q := must(pgwork.New(must(pgxpool.New(background, os.Args[1])), nil))
	check(q.Migrate(background))
	switch os.Args[2] {
	case "seed":
		seed(ctx, q)
	case "work":
		fmt.Println("started")
		check(q.Work(ctx, nil, load.Handler(func(ctx context.Context, job *pgwork.Job[int64]) error { return record(ctx, q, job) })))
	case "produce":
		produce(ctx, q, must(strconv.Atoi(os.Args[3])))
	}
}

// seed's job "running" runs until ctx ends.
func seed(ctx context.Context, q *pgwork.Queue) {
	add := func(spec pgwork.Spec) int64 { return must(q.Enqueue(background, q.Pool(), spec)).ID }
	running := make(chan bool)
	handler := still.Handler(func(run context.Context, job *pgwork.Job[string]) error {
		must(pgwork.Step(run, job, "step", func(context.Context) (string, error) { return "from the last release", nil }))
		switch job.Payload {
		case "dead":
			return pgwork.Permanent(errors.New("boom"))
		case "failed":
			return errors.New("boom")
		case "running":
			close(running)
			<-ctx.Done()
		}
		return job.SetResult(job.Payload)
	})
	add(still.With("succeeded").UniqueFor("once", time.Hour))
	add(still.With("failed").Group("g"))
	add(still.With("orphan").After(add(still.With("dead"))))
	check(q.WorkUntilIdle(background, nil, handler))
	check(q.Cancel(background, q.Pool(), add(still.With("canceled").Delay(time.Hour))))
	add(pgwork.Task[string]{Name: "unworked"}.With("ready").Group("g").Priority(3))
	check(q.LimitGroup(background, q.Pool(), "tenant:*", pgwork.Limit{Concurrency: 3, Rate: 1000, Per: time.Second}))
	check(q.SetSchedule(background, q.Pool(), pgwork.Schedule{Name: "yearly", Cron: "@yearly", Spec: still.With("tick").Lane("ticks")}))

	id := add(still.With("running").Lane("line").Debounce("key").Meta("a", "b"))
	go func() {
		<-running
		add(still.With("in line").Lane("line"))
		add(still.With("successor").Debounce("key"))
		add(still.With("child").After(id))
		fmt.Println("started")
	}()
	check(q.Work(ctx, nil, handler))
}

func record(ctx context.Context, q *pgwork.Queue, job *pgwork.Job[int64]) error {
	if job.Payload%10 == 0 {
		if _, err := pgwork.Step(ctx, job, "step", func(context.Context) (bool, error) { return true, nil }); err != nil {
			return err
		}
	}
	return pgx.BeginFunc(ctx, q.Pool(), func(tx pgx.Tx) error {
		_, err := tx.Exec(ctx, `insert into ledger values ($1)`, job.Payload)
		return errors.Join(err, job.Complete(ctx, tx))
	})
}

// produce prints, as it ends, how many jobs it enqueued and the most milliseconds that one took.
func produce(ctx context.Context, q *pgwork.Queue, rate int) {
	var (
		producers sync.WaitGroup
		count     atomic.Int64
		mu        sync.Mutex
		longest   time.Duration
	)
	tick := time.Tick(time.Second / time.Duration(rate))
	for range 4 {
		producers.Go(func() {
			for ; ctx.Err() == nil; <-tick {
				n, start := count.Add(1), time.Now()
				spec, name := load.With(n), fmt.Sprint(n%7)
				must(q.Enqueue(background, q.Pool(), []pgwork.Spec{
					spec, spec.Lane(name), spec.Unique(fmt.Sprint(n)), spec.Group("tenant:" + name), spec.Delay(time.Millisecond),
				}[n%5]))
				mu.Lock()
				longest = max(longest, time.Since(start))
				mu.Unlock()
			}
		})
	}
	fmt.Println("started")
	producers.Wait()
	fmt.Println(count.Load(), longest.Milliseconds())
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func must[V any](v V, err error) V {
	check(err)
	return v
}
