package soak

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork"
)

// A round of 30 jobs is enqueued this often.
const roundEvery = 100 * time.Millisecond

var (
	probe    = pgwork.Task[time.Time]{Name: "probe"}
	plain    = pgwork.Task[int]{Name: "plain"}
	flaky    = pgwork.Task[int]{Name: "flaky", Backoff: func(int) time.Duration { return 200 * time.Millisecond }}
	complete = pgwork.Task[int]{Name: "complete", Keep: 5 * time.Second}
	batched  = pgwork.Task[int]{Name: "batched"}
)

// load is the producer and the handlers, and what they have seen since the last sample.
type load struct {
	q    *pgwork.Queue
	runs atomic.Int64

	mu      sync.Mutex
	pickups []time.Duration
}

func (l *load) produce(ctx context.Context) error {
	err := l.q.LimitGroup(ctx, l.q.Pool(), "tenant:*", pgwork.Limit{Concurrency: 2, Rate: 100, Per: time.Second})
	ticker := time.NewTicker(roundEvery)
	defer ticker.Stop()
	for n := 0; err == nil; n++ {
		<-ticker.C
		err = pgx.BeginFunc(ctx, l.q.Pool(), func(tx pgx.Tx) error { return l.round(ctx, tx, n) })
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

// round uses names that keep changing, so that whatever is kept for a lane, a group or a key piles up.
func (l *load) round(ctx context.Context, tx pgx.Tx, n int) error {
	job := plain.With(n)
	lane, tenant, key := fmt.Sprint("lane:", n/5), fmt.Sprint("tenant:", n/10), fmt.Sprint(n/3)
	receipts, err := l.q.EnqueueMany(ctx, tx, slices.Concat(
		[]pgwork.Spec{
			job, flaky.With(n), complete.With(n), job.Delay(time.Second), job.Priority(1),
			job.Debounce("debounce:" + key), job.UniqueFor("unique:"+key, 2*time.Second),
			job.Lane(lane), job.Lane(lane), job.Group(tenant), job.Group(tenant),
		},
		slices.Repeat([]pgwork.Spec{batched.With(n)}, 5),
		slices.Repeat([]pgwork.Spec{job}, 12)))
	if err != nil {
		return err
	}
	_, err = l.q.EnqueueMany(ctx, tx, []pgwork.Spec{job.After(receipts[0].ID, receipts[1].ID), probe.With(time.Now())})
	return err
}

func (l *load) work(ctx context.Context) error {
	opts := &pgwork.WorkOptions{Schedules: []pgwork.Schedule{{Name: "tick", Cron: "@every 1s", Spec: plain.With(0)}}}
	return l.q.Work(ctx, opts,
		probe.Handler(l.runProbe), flaky.Handler(l.runFlaky), complete.Handler(l.runComplete),
		plain.Handler(func(context.Context, *pgwork.Job[int]) error {
			l.runs.Add(1)
			return nil
		}),
		batched.BatchHandler(20, func(_ context.Context, jobs []*pgwork.Job[int]) error {
			l.runs.Add(int64(len(jobs)))
			return nil
		}))
}

func (l *load) runProbe(_ context.Context, job *pgwork.Job[time.Time]) error {
	l.runs.Add(1)
	l.mu.Lock()
	defer l.mu.Unlock()
	l.pickups = append(l.pickups, time.Since(job.Payload))
	return nil
}

func (l *load) runFlaky(ctx context.Context, job *pgwork.Job[int]) error {
	l.runs.Add(1)
	_, err := pgwork.Step(ctx, job, "step", func(context.Context) (int, error) { return job.Payload, nil })
	if err == nil && job.Attempt == 1 {
		return errors.New("the first attempt fails")
	}
	return err
}

func (l *load) runComplete(ctx context.Context, job *pgwork.Job[int]) error {
	l.runs.Add(1)
	job.Then(plain.With(job.Payload))
	return pgx.BeginFunc(ctx, l.q.Pool(), func(tx pgx.Tx) error { return job.Complete(ctx, tx) })
}

// takePickups returns the median and the 99th percentile since the last call, or zeros if no probe ran.
func (l *load) takePickups() (median, slow time.Duration) {
	l.mu.Lock()
	defer l.mu.Unlock()
	seen := l.pickups
	l.pickups = nil
	if len(seen) == 0 {
		return 0, 0
	}
	slices.Sort(seen)
	return seen[len(seen)/2], seen[len(seen)*99/100]
}
