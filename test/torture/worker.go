package torture

import (
	"context"
	"errors"
	"math/rand/v2"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/test/torture/history"
)

var errPlanned = errors.New("this attempt fails by plan")

func (c *child) work(ctx context.Context) error {
	listenPool, err := pgxpool.New(ctx, c.ListenURL)
	if err != nil {
		return err
	}
	go c.recordStalls()
	handlers := []pgwork.Handler{
		bulkTask.Handler(func(_ context.Context, job *pgwork.Job[int64]) error { return c.runBulk(job) }),
		bulkBatchTask.BatchHandler(200, func(_ context.Context, jobs []*pgwork.Job[int64]) error { return c.runBulk(jobs...) }),
		c.handler(taskCrowd), c.handler(history.Canary),
	}
	concurrency := 256
	if c.Role == worker {
		concurrency, handlers = 32, append(handlers, c.mixedHandlers()...)
	}
	c.log.Add(history.Event{Kind: history.Worker, Name: c.Node, N: int64(concurrency)})
	err = c.q.Work(ctx, &pgwork.WorkOptions{
		Concurrency: concurrency, Lease: lease, ShutdownGrace: 100 * time.Millisecond, ListenPool: listenPool,
		Schedules: []pgwork.Schedule{schedule(declaredSchedule)},
	}, handlers...)
	if ctx.Err() != nil {
		return nil // a shutdown in an outage can't store its outcomes, and says so
	}
	return errors.Join(errors.New("the worker stopped unasked"), err)
}

func (c *child) mixedHandlers() []pgwork.Handler {
	return []pgwork.Handler{
		c.handler(taskPlain), c.handler(taskKept), c.handler(taskNarrow), c.handler(taskRated),
		tickTask.Handler(func(_ context.Context, job *pgwork.Job[string]) error {
			c.log.Add(history.Event{
				Kind: history.Tick, Name: job.Payload, ID: job.ID, Claim: claimOf(job), Then: history.Time(job.Tick.UnixMicro()),
			})
			return nil
		}),
		appendTask.Handler(func(ctx context.Context, job *pgwork.Job[[]history.Job]) error {
			return perform(ctx, c, job, job.Payload...)
		}),
		retried[history.Job](taskBatch).BatchHandler(5, func(ctx context.Context, jobs []*pgwork.Job[history.Job]) error {
			failures := pgwork.BatchError{}
			for _, job := range jobs {
				if err := perform(ctx, c, job, job.Payload); err != nil {
					failures[job.ID] = err
				}
			}
			return failures
		}),
	}
}

func (c *child) handler(task string) pgwork.Handler {
	return retried[history.Job](task).Handler(func(ctx context.Context, job *pgwork.Job[history.Job]) error {
		err := perform(ctx, c, job, job.Payload)
		if errors.Is(err, errPlanned) && job.ID%4 == 0 {
			panic(err)
		}
		return err
	})
}

// claimOf returns the stamp that audit.sql gave the job's claim. The checker objects to a run with none.
func claimOf[T any](job *pgwork.Job[T]) history.Time {
	stamp, _ := strconv.ParseInt(job.Meta["claim"], 10, 64)
	return history.Time(stamp)
}

// recordStalls notes when the process stood still, frozen or starved, for so long that it may have
// been late to cancel its handlers. They get a tenth of the lease.
func (c *child) recordStalls() {
	for last := history.Now(); ; {
		time.Sleep(lease / 100)
		now := history.Now()
		if now > last.Add(lease/15) {
			c.log.Add(history.Event{Kind: history.Stall, Then: last})
		}
		last = now
	}
}

func (c *child) runBulk(jobs ...*pgwork.Job[int64]) error {
	e := history.Event{Kind: history.Bulk}
	for _, job := range jobs {
		e.Refs, e.N = append(e.Refs, job.Payload), max(e.N, int64(job.Attempt-1))
	}
	c.log.Add(e)
	return nil
}

// perform records a run that does what the last of its plans says.
func perform[T any](ctx context.Context, c *child, job *pgwork.Job[T], plans ...history.Job) error {
	start := history.Event{Kind: history.Start, Run: c.log.Serial(), ID: job.ID, Claim: claimOf(job), N: int64(job.Attempt)}
	for _, plan := range plans {
		start.Refs = append(start.Refs, plan.Ref)
	}
	c.log.Add(start)
	plan := plans[len(plans)-1]
	end := history.Event{Kind: history.End, Run: start.Run, Then: busy(ctx, plan.Work)}

	err := act(ctx, c, job, plan, start.Run)
	c.noteTrouble(err)
	_, snoozed := errors.AsType[*pgwork.SnoozeError](err)
	switch {
	case snoozed:
		end.Outcome = history.Snoozed
	case err == nil && !plan.Complete:
		end.Outcome = history.Succeeded
	case ctx.Err() != nil:
		end.Outcome = history.Interrupted
	default: // or it called Complete, and the transaction decides
		end.Outcome = history.Failed
	}
	c.log.Add(end)
	return err
}

// busy waits for d or until ctx ends, and returns when it last saw ctx live.
func busy(ctx context.Context, d time.Duration) (live history.Time) {
	for end := history.Now().Add(d); live < end; {
		engine.Sleep(ctx, min(d, 50*time.Millisecond))
		now := history.Now()
		if ctx.Err() != nil {
			break
		}
		live = now
	}
	return live
}

// act goes on even if ctx has ended, so that it is the queue that must turn away a stale run.
func act[T any](ctx context.Context, c *child, job *pgwork.Job[T], plan history.Job, run int64) error {
	if plan.Step {
		first, err := pgwork.Step(ctx, job, "step", func(context.Context) (int64, error) { return run, nil })
		if err != nil {
			return err
		}
		c.log.Add(history.Event{Kind: history.Stepped, Run: run, N: first})
	}
	if left := time.Duration(plan.SnoozeUntil-history.Now()) * time.Microsecond; plan.SnoozeUntil != 0 && left > 0 {
		if plan.Ref%2 == 0 {
			return pgwork.SnoozeGroup(left)
		}
		return pgwork.Snooze(max(left/2, 50*time.Millisecond))
	}
	if plan.Then != nil {
		job.Then(specOf(*plan.Then, nil))
	}
	fails := plan.Doomed || job.Attempt <= plan.Fails
	switch {
	case plan.Complete:
		return complete(ctx, c, job, plan, run, fails)
	case fails:
		return errPlanned
	case plan.Ref%2 == 0:
		return ctx.Err()
	default:
		return nil
	}
}

// complete calls Complete in a transaction. Half of the time its result contradicts what the
// transaction did, since only the transaction may decide the job's outcome.
func complete[T any](ctx context.Context, c *child, job *pgwork.Job[T], plan history.Job, run int64, rollBack bool) error {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), txTimeout)
	defer cancel()
	tx, err := c.q.Pool().Begin(ctx)
	if err != nil {
		return err
	}
	defer tx.Rollback(ctx)
	if _, err := tx.Exec(ctx, "insert into public.effect values ($1)", plan.Ref); err != nil {
		return err
	}
	if err := job.Complete(ctx, tx); err != nil {
		return err
	}
	time.Sleep(rand.N(5 * time.Millisecond))
	if !rollBack {
		c.log.Add(history.Event{Kind: history.Completing, Run: run})
		if err := commitOrAbandon(ctx, tx); err != nil {
			return err
		}
	}
	if run%2 == 0 {
		return errPlanned
	}
	return nil
}
