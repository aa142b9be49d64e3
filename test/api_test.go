package test

import (
	"context"
	"database/sql"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestNewDoesNoIOAndChecksItsArguments(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{})
	assert.Zero(t, f.pool.Stat().NewConnsCount())
	_, err := pgwork.New(nil, nil)
	assert.ErrorIs(t, err, pgwork.ErrInvalid)
	for _, schema := range []string{strings.Repeat("s", 64), "pg_jobs", "a\x00"} {
		_, err = pgwork.New(f.pool, &pgwork.Options{Schema: schema})
		assert.ErrorIs(t, err, pgwork.ErrInvalid, "%q", schema)
	}
	for _, db := range []pgwork.DB{nil, pgwork.FromSQL(nil), pgwork.FromSQL((*sql.Tx)(nil))} {
		assert.NotPanics(t, func() { _, err = f.Enqueue(f.ctx, db, plainTask.With(0)) })
		assert.ErrorIs(t, err, pgwork.ErrInvalid)
	}

	_, err = f.Enqueue(f.ctx, f.pool, plainTask.With(0))
	assert.ErrorIs(t, err, pgwork.ErrSchema)
	_, err = f.Get(f.ctx, 1)
	assert.ErrorIs(t, err, pgwork.ErrSchema)
	assert.ErrorIs(t, f.Cancel(f.ctx, f.pool, 1), pgwork.ErrSchema)
}

func TestWorkChecksItsOptionsAndHandlers(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	good := succeeding(plainTask)
	for cause, opts := range map[string]pgwork.WorkOptions{
		"Concurrency": {Concurrency: -1}, "PollInterval": {PollInterval: -1}, "Lease": {Lease: 30}, "ShutdownGrace": {ShutdownGrace: -1},
	} {
		err := f.WorkUntilIdle(f.ctx, &opts, good)
		assert.ErrorIs(t, err, pgwork.ErrInvalid)
		assert.ErrorContains(t, err, cause)
	}
	for cause, handler := range map[string]pgwork.Handler{
		"two handlers": good,
		"no function":  auditTask.Handler(nil),
		"name":         succeeding(pgwork.Task[int]{}),
		"MaxAttempts":  succeeding(pgwork.Task[int]{Name: "t", MaxAttempts: -1}),
		"Keep":         succeeding(pgwork.Task[int]{Name: "t", Keep: -1}),
	} {
		err := f.WorkUntilIdle(f.ctx, nil, good, handler)
		assert.ErrorIs(t, err, pgwork.ErrInvalid)
		assert.ErrorContains(t, err, cause)
	}

	const forever = time.Duration(math.MaxInt64)
	task := pgwork.Task[int]{Name: "patient", Timeout: forever, Keep: forever}
	id := f.add(task.With(0))
	f.drain(pgwork.WorkOptions{PollInterval: forever, Lease: forever, ShutdownGrace: forever}, succeeding(task))
	assert.Equal(t, pgwork.StateSucceeded, f.job(id).State)
}

func TestSpecIsAValueWhoseLastCallWins(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	at := time.Date(2100, 1, 2, 3, 4, 5, 6000, time.FixedZone("", 3600))
	base := plainTask.With(7).Priority(1).Priority(2).MaxAttempts(3).Meta("a", "1").Meta("b", "2")
	ids := f.addAll(base.Meta("a", "changed").Delay(time.Hour).At(at), base.At(at).Delay(0))

	info := f.job(ids[0])
	assert.Equal(t, map[string]string{"a": "changed", "b": "2"}, info.Meta)
	assert.True(t, at.Equal(info.RunAt))
	assert.Equal(t, []any{"plain", pgwork.StateScheduled, 0, 3, 2}, []any{info.Task, info.State, info.Attempt, info.MaxAttempts, info.Priority})
	assert.Equal(t, []bool{true, true}, []bool{info.FinishedAt.IsZero(), info.Tick.IsZero()})

	handler, runs := holding(t, plainTask)
	f.start(pgwork.WorkOptions{}, handler)
	run := receive(t, runs)
	assert.Equal(t, map[string]string{"a": "1", "b": "2"}, run.Meta)
	assert.Equal(t, []any{ids[1], 7, pgwork.StateRunning, 1}, []any{run.ID, run.Payload, run.State, run.Attempt})
	seen, err := json.Marshal(run.JobInfo)
	require.NoError(t, err)
	stored, err := json.Marshal(f.job(run.ID))
	require.NoError(t, err)
	assert.JSONEq(t, string(stored), string(seen), "a handler sees what Get sees")
}

func TestEnqueueManyReturnsReceiptsInOrder(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	assert.Empty(t, f.addAll())
	for _, first := range []pgwork.Spec{plainTask.With(0), plainTask.With(0).Priority(1)} {
		jobs := numbered(plainTask, 3000)
		jobs[0] = first
		ids := f.addAll(jobs...)
		assert.IsIncreasing(t, ids)
		assert.Equal(t, len(jobs), queryOne[int](f, `select count(*) from unnest($1::bigint[]) with ordinality u (id, n)
			join pgwork.jobs j using (id) where j.payload::text::int = u.n - 1`, ids))
	}
}

func TestPayloadComesBackByteForByte(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	task := pgwork.Task[json.RawMessage]{Name: "raw", Keep: time.Hour, Backoff: noBackoff}
	want := map[int64]string{}
	for _, text := range []string{
		`"\u0000"`, `{"\u0000":["\ud800"]}`, `18446744073709551615`, `-9223372036854775808`, `1e999999`, `1.10`, `null`,
		`{"b":1,"a":2,"a":3}`, `"NULL"`, `"{\\\",'} é 😀"`, strings.Repeat("[", 5000) + strings.Repeat("]", 5000),
	} {
		spec := task.With(json.RawMessage(text))
		want[f.add(spec)], want[f.add(spec.Priority(1))], want[f.addIn(pgwork.FromSQL(f.sqlDB()), spec)] = text, text, text
		spaced := " " + text + "\r\n"
		want[queryOne[int64](f, `select pgwork.add_job('raw', $1::text::json)`, spaced)] = spaced
	}
	f.drain(pgwork.WorkOptions{}, task.Handler(func(_ context.Context, job *pgwork.Job[json.RawMessage]) error {
		assert.Equal(t, want[job.ID], string(job.RawPayload))
		if job.Attempt == 1 {
			return errBoom
		}
		return nil
	}))
	for id, text := range want {
		info := f.job(id)
		assert.Equal(t, []any{pgwork.StateSucceeded, text}, []any{info.State, string(info.RawPayload)})
	}
}

func TestKeepSaysHowLongASucceededJobStays(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	brief := pgwork.Task[int]{Name: "brief", Keep: 50 * time.Millisecond}
	ids := f.addAll(plainTask.With(0), auditTask.With(0), brief.With(0))
	f.drain(pgwork.WorkOptions{}, succeeding(plainTask), succeeding(auditTask), succeeding(brief))
	_, err := f.Get(f.ctx, ids[0])
	assert.ErrorIs(t, err, pgwork.ErrNotFound)

	f.start(shortLease, succeeding(auditTask), succeeding(brief))
	f.awaitState(ids[2], stateGone)
	info := f.job(ids[1])
	assert.Equal(t, pgwork.StateSucceeded, info.State)
	assert.WithinRange(t, info.FinishedAt, info.CreatedAt, f.dbNow())
}

func TestCancelEndsAWaitingJobOnlyIfItCommits(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := f.addAll(plainTask.With(0), plainTask.With(1).Delay(time.Millisecond), plainTask.With(2))
	tx := f.begin()
	require.NoError(t, errors.Join(f.Cancel(f.ctx, f.pool, ids[0]), f.Cancel(f.ctx, f.pool, ids[1]),
		f.Cancel(f.ctx, tx, ids[2]), tx.Rollback(f.ctx)))
	handler, ran := recording(plainTask)
	f.drain(pgwork.WorkOptions{}, handler)
	assert.Equal(t, []int{2}, payloadsOf(ran))
	for _, id := range ids[:2] {
		assert.Equal(t, pgwork.StateCanceled, f.job(id).State)
	}
}

func TestCancelEndsARunningHandlersContext(t *testing.T) {
	t.Parallel()
	for notify, poll := range map[string]time.Duration{"on": time.Hour, "off": 50 * time.Millisecond} {
		t.Run("notify "+notify, func(t *testing.T) {
			t.Parallel()
			f := openFixture(t, pgtest.Database(t), pgwork.Options{}, withSetting("pgwork.notify", notify)).migrated()
			handler, runs := holding(t, auditTask)
			ids := f.addAll(numbered(auditTask, 3)...)
			w := f.start(pgwork.WorkOptions{PollInterval: poll}, handler)
			held := []*heldRun[int]{receive(t, runs), receive(t, runs), receive(t, runs)}
			for i, outcome := range []error{nil, context.Canceled} {
				require.NoError(t, f.Cancel(f.ctx, f.pool, held[i].ID))
				receive(t, held[i].ctx.Done())
				held[i].finish(outcome)
			}
			assert.NoError(t, held[2].ctx.Err())
			held[2].finish(nil)
			w.stop()
			assert.Equal(t, []string{"canceled", "canceled", "succeeded"},
				queryOne[[]string](f, `select array_agg(state order by state) from pgwork.jobs where id = any ($1)`, ids))
			assert.Empty(t, f.logs.String())
		})
	}
}

// Promise 10: every change of state is one conditional write.

func TestChangeFromTheWrongStateIsAConflict(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := f.addAll(auditTask.With(0), auditTask.With(1).MaxAttempts(1), plainTask.With(0))
	require.NoError(t, f.Cancel(f.ctx, f.pool, ids[2]))
	f.drain(pgwork.WorkOptions{}, auditTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		return []error{nil, errBoom}[job.Payload]
	}))
	tx := f.begin()
	for i, state := range []pgwork.State{pgwork.StateSucceeded, pgwork.StateDead, pgwork.StateCanceled} {
		assert.ErrorIs(t, f.Cancel(f.ctx, tx, ids[i]), pgwork.ErrConflict)
		assert.Equal(t, state, f.job(ids[i]).State)
	}
	assert.ErrorIs(t, f.Cancel(f.ctx, tx, math.MaxInt64), pgwork.ErrNotFound)
	assert.NoError(t, tx.Commit(f.ctx))
}

func TestRacingChangesHaveOneWinner(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	var (
		racers sync.WaitGroup
		mu     sync.Mutex
		wins   = map[int64]int{}
	)
	ids := f.addAll(numbered(auditTask, 300)...)
	f.drain(pgwork.WorkOptions{Concurrency: 2}, auditTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		for range 2 {
			racers.Go(func() {
				if err := f.Cancel(f.ctx, f.pool, job.ID); err != nil {
					assert.ErrorIs(t, err, pgwork.ErrConflict)
					return
				}
				mu.Lock()
				defer mu.Unlock()
				wins[job.ID]++
			})
		}
		return nil
	}))
	racers.Wait()
	for _, id := range ids {
		require.LessOrEqual(t, wins[id], 1)
		require.Equal(t, []pgwork.State{pgwork.StateSucceeded, pgwork.StateCanceled}[wins[id]], f.job(id).State)
	}
}

func TestMiddlewareWrapsEveryEnqueueAndRun(t *testing.T) {
	t.Parallel()
	type layerKey struct{}
	var calls []string
	layer := func(name string) pgwork.Middleware {
		return pgwork.Middleware{
			Enqueue: func(ctx context.Context, jobs []pgwork.Spec, next pgwork.EnqueueFunc) ([]pgwork.Receipt, error) {
				calls = append(calls, name+" enqueues "+jobs[0].Task())
				return next(ctx, []pgwork.Spec{jobs[0].Meta("layer", name)})
			},
			Run: func(ctx context.Context, jobs []*pgwork.JobInfo, next func(context.Context) error) error {
				calls = append(calls, name+" runs "+jobs[0].Task)
				return next(context.WithValue(ctx, layerKey{}, name))
			},
		}
	}
	f := openFixture(t, pgtest.Database(t), pgwork.Options{Middleware: []pgwork.Middleware{layer("outer"), {}, layer("inner")}}).migrated()
	f.add(plainTask.With(0))
	f.drain(pgwork.WorkOptions{}, plainTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		calls = append(calls, fmt.Sprint("handler sees ", ctx.Value(layerKey{}), " ", job.Meta))
		job.Then(auditTask.With(0))
		return nil
	}))
	assert.Equal(t, []string{
		"outer enqueues plain", "inner enqueues plain", "outer runs plain", "inner runs plain",
		"handler sees inner map[layer:inner]", "outer enqueues audit", "inner enqueues audit",
	}, calls)
}

func TestMiddlewareDecidesTheOutcome(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{Middleware: []pgwork.Middleware{{
		Run: func(ctx context.Context, jobs []*pgwork.JobInfo, next func(context.Context) error) error {
			if jobs[0].Attempt == 1 {
				panic("in middleware")
			}
			return pgwork.Permanent(next(ctx))
		},
	}}}).migrated()
	id := f.add(auditTask.With(0))
	f.drain(pgwork.WorkOptions{}, auditTask.Handler(func(context.Context, *pgwork.Job[int]) error { panic("in the handler") }))
	info := f.job(id)
	assert.Equal(t, pgwork.StateDead, info.State)
	require.Len(t, info.Errors, 2)
	assert.Contains(t, info.Errors[0].Error, "in middleware")
	assert.Contains(t, info.Errors[1].Error, "in the handler")
}

func TestOnStatusFollowsAWorkersLife(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	far, proxy := f.proxied()
	handler, runs := holding(t, plainTask)
	w := far.start(pgwork.WorkOptions{ShutdownGrace: time.Hour}, handler)
	reaches := func(want pgwork.Status) {
		t.Helper()
		w.awaitStatus(fmt.Sprintf("%+v", want), func(s pgwork.Status) bool { return assert.ObjectsAreEqual(want, s) })
	}
	reaches(pgwork.Status{Connected: true, Listening: true})
	f.add(plainTask.With(0))
	reaches(pgwork.Status{Connected: true, Listening: true, Running: 1})
	proxy.Cut()
	reaches(pgwork.Status{Running: 1})
	proxy.Restore()
	w.cancel()
	reaches(pgwork.Status{Connected: true, Listening: true, Stopping: true, Running: 1})
	receive(t, runs).finish(nil)
	require.NoError(t, w.wait())
	assert.Equal(t, pgwork.Status{Stopping: true}, *w.status.Load())
}

func (f *fixture) sqlDB() *sql.DB {
	db := stdlib.OpenDBFromPool(f.pool)
	f.t.Cleanup(func() { _ = db.Close() })
	return db
}

func TestFromSQLEnqueuesCancelsAndCompletes(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	db := f.sqlDB()
	tx, err := db.BeginTx(f.ctx, nil)
	require.NoError(t, err)
	f.addIn(pgwork.FromSQL(tx), auditTask.With(0))
	require.NoError(t, tx.Rollback())
	require.Zero(t, f.jobsInView())

	conn, err := db.Conn(f.ctx)
	require.NoError(t, err)
	receipts, err := f.EnqueueMany(f.ctx, pgwork.FromSQL(conn), []pgwork.Spec{auditTask.With(1).Unique("k"), auditTask.With(2).Unique("k"), auditTask.With(3)})
	require.NoError(t, errors.Join(err, conn.Close()))
	assert.Equal(t, pgwork.Receipt{ID: receipts[0].ID, Existing: true}, receipts[1])
	require.NoError(t, f.Cancel(f.ctx, pgwork.FromSQL(db), receipts[2].ID))
	assert.ErrorIs(t, f.Cancel(f.ctx, pgwork.FromSQL(db), -1), pgwork.ErrNotFound)

	f.drain(pgwork.WorkOptions{}, auditTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		tx, err := db.BeginTx(ctx, nil)
		if err != nil {
			return err
		}
		return pgwork.Permanent(errors.Join(job.Complete(ctx, pgwork.FromSQL(tx)), tx.Commit(), errBoom))
	}))
	assert.Equal(t, pgwork.StateSucceeded, f.job(receipts[0].ID).State)
}
