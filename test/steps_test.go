package test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func yielding[R any](result R) func(context.Context) (R, error) {
	return func(context.Context) (R, error) { return result, nil }
}

func TestStepGivesEveryAttemptTheStoredValue(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	type card struct {
		Number int64
		Secret string `json:"-"`
	}
	var seen []any
	handle := func(ctx context.Context, job *pgwork.Job[int]) error {
		loose, err1 := pgwork.Step(ctx, job, "loose", yielding(map[string]any{"n": int64(1234567890123456789)}))
		typed, err2 := pgwork.Step(ctx, job, "typed", yielding(&card{1234567890123456789, "secret"}))
		assert.NoError(t, errors.Join(err1, err2))
		seen = append(seen, []any{loose, typed})
		return errAttempt
	}
	task := pgwork.Task[int]{Name: "twice", MaxAttempts: 2, Backoff: noBackoff}
	f.add(task.With(0))
	f.drain(pgwork.WorkOptions{}, task.Handler(handle))
	_ = handle(f.ctx, &pgwork.Job[int]{}) // as in a unit test

	want := []any{map[string]any{"n": float64(1234567890123456789)}, &card{Number: 1234567890123456789}}
	assert.Equal(t, []any{want, want, want}, seen)
}

func TestStepsThatRaceUnderOneNameAllSeeTheFirst(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	f.add(taskA.With(0))
	run := f.nextRun(runs, 0)
	var seen [20]int
	var running, steps sync.WaitGroup
	running.Add(len(seen))
	for i := range seen {
		steps.Go(func() {
			var err error
			seen[i], err = pgwork.Step(run.ctx, run.Job, "s", func(context.Context) (int, error) {
				running.Done()
				running.Wait()
				return i, nil
			})
			assert.NoError(t, err)
		})
	}
	steps.Wait()
	stored := queryOne[int](f, `select result::text::integer from pgwork.step`)
	for _, result := range seen {
		assert.Equal(t, stored, result)
	}
	run.finish(nil)
}

// functionCalls is a tracer that tells a test of each call that a worker makes to the schema.
type functionCalls func(sql string, args []any)

func (c functionCalls) trace(cfg *pgxpool.Config) { cfg.ConnConfig.Tracer = c }

func (c functionCalls) TraceBatchStart(ctx context.Context, _ *pgx.Conn, data pgx.TraceBatchStartData) context.Context {
	for _, query := range data.Batch.QueuedQueries {
		c(query.SQL, query.Arguments)
	}
	return ctx
}

func (functionCalls) TraceQueryStart(ctx context.Context, _ *pgx.Conn, _ pgx.TraceQueryStartData) context.Context {
	return ctx
}
func (functionCalls) TraceQueryEnd(context.Context, *pgx.Conn, pgx.TraceQueryEndData)     {}
func (functionCalls) TraceBatchQuery(context.Context, *pgx.Conn, pgx.TraceBatchQueryData) {}
func (functionCalls) TraceBatchEnd(context.Context, *pgx.Conn, pgx.TraceBatchEndData)     {}

func TestStepsOfManyHandlersShareCalls(t *testing.T) {
	t.Parallel()
	const jobs, steps = 1000, 5
	var writes, reads atomic.Int64
	f := openFixture(t, pgtest.Database(t), pgwork.Options{}, functionCalls(func(sql string, _ []any) {
		if strings.Contains(sql, "store_step") {
			writes.Add(1)
		} else if strings.Contains(sql, "read_steps") {
			reads.Add(1)
		}
	}).trace).migrated()
	f.addAll(numbered(plainTask, jobs)...)
	var ran atomic.Int64
	var snoozed sync.Map
	f.drain(pgwork.WorkOptions{Concurrency: 100}, plainTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		for i := range steps {
			result, err := pgwork.Step(ctx, job, fmt.Sprint(i), func(context.Context) (int, error) {
				ran.Add(1)
				return job.Payload*steps + i, nil
			})
			assert.NoError(t, err)
			assert.Equal(t, job.Payload*steps+i, result)
		}
		if _, again := snoozed.LoadOrStore(job.ID, true); !again && job.Payload%100 == 0 {
			return pgwork.Snooze(0) // it comes back with steps, and with no attempt spent
		}
		return nil
	}))
	assert.EqualValues(t, jobs*steps, ran.Load())
	assert.EqualValues(t, jobs/100, reads.Load(), "only jobs with steps read them")
	assert.Less(t, writes.Load(), int64(jobs*steps/5))
	f.awaitNoLeftovers()
}

func TestStepThatTheDatabaseRefusesFailsAloneAndCallsAreBounded(t *testing.T) {
	t.Parallel()
	const jobs, size = 60, 100_000
	var largest atomic.Int64 // one goroutine at a time stores steps
	f := openFixture(t, pgtest.Database(t), pgwork.Options{}, functionCalls(func(sql string, args []any) {
		if strings.Contains(sql, "store_steps") {
			largest.Store(max(largest.Load(), int64(len(args[0].([]int64)))))
		}
	}).trace).migrated()
	f.exec(`alter table pgwork.step add check (name <> 'refused')`)
	task := pgwork.Task[int]{Name: "once", MaxAttempts: 1}
	f.addAll(numbered(task, jobs)...)
	var running sync.WaitGroup
	running.Add(jobs)
	f.drain(pgwork.WorkOptions{Concurrency: jobs}, task.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		name := "taken"
		if job.Payload%20 == 7 {
			name = "refused"
		}
		_, err := pgwork.Step(ctx, job, name, func(context.Context) (string, error) {
			running.Done()
			running.Wait()
			return strings.Repeat("x", size), nil
		})
		return err
	}))
	assert.Equal(t, []string{"7", "27", "47"}, queryOne[[]string](f, `select array_agg(payload::text order by id) from pgwork.jobs`))
	require.Greater(t, largest.Load(), int64(1))
	assert.LessOrEqual(t, largest.Load()*size, int64(1<<20))
}
