package pgworktest_test

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"runtime"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	_ "github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/pgworktest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type (
	email struct{ To string }
	job   = pgwork.Job[email]
)

var send = pgwork.Task[email]{Name: "send"}

func open(t *testing.T) *pgworktest.Queue {
	t.Parallel()
	return pgworktest.Open(t, pgtest.Database(t), nil)
}

func enqueue(t *testing.T, q *pgworktest.Queue, db pgwork.DB, spec pgwork.Spec) int64 {
	t.Helper()
	receipt, err := q.Enqueue(t.Context(), db, spec)
	require.NoError(t, err)
	return receipt.ID
}

func recording(sent *[]string) pgwork.Handler {
	return send.Handler(func(_ context.Context, j *job) error {
		*sent = append(*sent, j.Payload.To)
		return nil
	})
}

type fatalRecorder struct {
	testing.TB
	message string
}

func (r *fatalRecorder) Fatalf(format string, args ...any) {
	r.message = fmt.Sprintf(format, args...)
	runtime.Goexit()
}

// failure returns the message with which fn ends its test.
func failure(t *testing.T, fn func(testing.TB)) string {
	r, done := &fatalRecorder{TB: t}, make(chan struct{})
	go func() {
		defer close(done)
		fn(r)
	}()
	<-done
	return r.message
}

func TestEachQueueIsApartAndLeavesNothing(t *testing.T) {
	t.Parallel()
	pool := pgtest.Pool(t, pgtest.Database(t))
	t.Run("two queues", func(t *testing.T) {
		a, b := pgworktest.New(t, pool, nil), pgworktest.New(t, pool, nil)
		enqueue(t, a, pool, send.With(email{"a"}))
		pgworktest.RequireEnqueued(t, a, pool, send, email{"a"})
		pgworktest.RequireNotEnqueued(t, b, pool, send)
	})
	var left int
	require.NoError(t, pool.QueryRow(t.Context(), `select count(*) from pg_namespace where nspname like 'pgwork%'`).Scan(&left))
	require.Zero(t, left)
}

func TestASchemaThatExistsIsRefusedAndKept(t *testing.T) {
	t.Parallel()
	pool, opts := pgtest.Pool(t, pgtest.Database(t)), &pgwork.Options{Schema: `My "jobs"`}
	q := pgworktest.New(t, pool, opts)
	enqueue(t, q, pool, send.With(email{"a"}))
	t.Run("again", func(t *testing.T) {
		require.Contains(t, failure(t, func(t testing.TB) { pgworktest.New(t, pool, opts) }), "already exists")
	})
	pgworktest.RequireEnqueued(t, q, pool, send, email{"a"})
	require.Contains(t, failure(t, func(t testing.TB) { pgworktest.Open(t, "", nil) }), "URL is empty")
}

func TestEnqueuedSeesIntoATransaction(t *testing.T) {
	q := open(t)
	tx, err := q.Pool().Begin(t.Context())
	require.NoError(t, err)
	defer tx.Rollback(t.Context())
	id := enqueue(t, q, tx, send.With(email{"a\x00<b>"}).Delay(time.Hour).Group("g").Lane("l").Unique("k").Meta("m", "v"))

	seen := pgworktest.RequireEnqueued(t, q, tx, send, email{"a\x00<b>"})
	pgworktest.RequireNotEnqueued(t, q, q.Pool(), send)

	require.NoError(t, tx.Commit(t.Context()))
	stored, err := q.Get(t.Context(), id)
	require.NoError(t, err)
	require.EqualExportedValues(t, inUTC(*stored), inUTC(seen.JobInfo))
}

func inUTC(j pgwork.JobInfo) pgwork.JobInfo {
	j.RunAt, j.CreatedAt, j.Tick, j.FinishedAt = j.RunAt.UTC(), j.CreatedAt.UTC(), j.Tick.UTC(), j.FinishedAt.UTC()
	return j
}

func TestEnqueuedThroughDatabaseSQL(t *testing.T) {
	q := open(t)
	db, err := sql.Open("pgx", q.Pool().Config().ConnString())
	require.NoError(t, err)
	defer db.Close()
	tx, err := db.Begin()
	require.NoError(t, err)
	defer tx.Rollback()
	_, err = tx.Exec(`select ` + q.Schema() + `.add_job('send', '{ "to": "a" }')`)
	require.NoError(t, err)
	pgworktest.RequireEnqueued(t, q, pgwork.FromSQL(tx), send, email{"a"})
}

func TestFailedAssertionsListWhatIsThere(t *testing.T) {
	q := open(t)
	for _, to := range []string{"a", "a"} {
		enqueue(t, q, q.Pool(), send.With(email{to}))
	}
	require.NoError(t, q.Cancel(t.Context(), q.Pool(), enqueue(t, q, q.Pool(), send.With(email{"b"}))))
	const there = "\n\tjob 1, ready: {\"To\":\"a\"}\n\tjob 2, ready: {\"To\":\"a\"}"

	require.Equal(t, `pgworktest: want one "send" job with payload {"To":"b"}, found 0`+there,
		failure(t, func(t testing.TB) { pgworktest.RequireEnqueued(t, q, q.Pool(), send, email{"b"}) }))
	require.Contains(t, failure(t, func(t testing.TB) { pgworktest.RequireEnqueued(t, q, q.Pool(), send, email{"a"}) }), "found 2")
	require.Equal(t, `pgworktest: want no "send" job, found 2`+there,
		failure(t, func(t testing.TB) { pgworktest.RequireNotEnqueued(t, q, q.Pool(), send) }))
}

func TestRunReportsEachOutcome(t *testing.T) {
	q := open(t)
	boom := errors.New("boom")
	for _, c := range []struct {
		returns error
		state   pgwork.State
		attempt int
	}{
		{nil, pgwork.StateSucceeded, 1},
		{boom, pgwork.StateScheduled, 1},
		{pgwork.Permanent(boom), pgwork.StateDead, 1},
		{pgwork.Snooze(0), pgwork.StateReady, 0},
	} {
		runs := 0
		task := pgwork.Task[email]{Name: "send", Backoff: func(int) time.Duration { return time.Hour }}
		got := q.Run(t, task.Handler(func(context.Context, *job) error { runs++; return c.returns }), task.With(email{}))
		require.Equal(t, c.returns, got.Err)
		require.Equal(t, c.state, got.State)
		require.Equal(t, c.attempt, got.Attempt)
		require.Equal(t, 1, runs)
	}

	got := q.Run(t, send.Handler(func(context.Context, *job) error { panic("oh") }), send.With(email{}))
	require.ErrorContains(t, got.Err, "panic: oh")
	slow := pgwork.Task[email]{Name: "slow", Timeout: time.Millisecond}
	got = q.Run(t, slow.Handler(func(ctx context.Context, _ *job) error { <-ctx.Done(); return ctx.Err() }), slow.With(email{}))
	require.ErrorIs(t, got.Err, context.DeadlineExceeded)
}

func TestRunTouchesNoOtherJobAndNeedsOneConnection(t *testing.T) {
	t.Parallel()
	pool := pgtest.Pool(t, pgtest.Database(t), func(c *pgxpool.Config) { c.MaxConns = 1 })
	q := pgworktest.New(t, pool, nil)
	enqueue(t, q, pool, send.With(email{"earlier"}).Priority(-1))
	before := pgworktest.RequireEnqueued(t, q, pool, send, email{"earlier"})

	kept := pgwork.Task[email]{Name: "send", Keep: time.Hour}
	got := q.Run(t, kept.Handler(func(ctx context.Context, j *job) error {
		j.Then(send.With(email{"next"}))
		return errors.Join(j.SetResult(7), pgx.BeginFunc(ctx, pool, func(tx pgx.Tx) error { return j.Complete(ctx, tx) }))
	}), send.With(email{"this"}).Lane("l").Delay(time.Hour))

	require.NoError(t, got.Err)
	require.Equal(t, pgwork.StateSucceeded, got.State)
	require.JSONEq(t, "7", string(got.Result))
	require.Equal(t, before.JobInfo, pgworktest.RequireEnqueued(t, q, pool, send, email{"earlier"}).JobInfo)
	pgworktest.RequireEnqueued(t, q, pool, send, email{"next"})
}

func TestRunJobRetriesAndKeepsSteps(t *testing.T) {
	q := open(t)
	charges := 0
	handler := send.Handler(func(ctx context.Context, j *job) error {
		_, err := pgwork.Step(ctx, j, "charge", func(context.Context) (int, error) { charges++; return charges, nil })
		if j.Attempt == 1 {
			return errors.New("boom")
		}
		return err
	})
	first := q.Run(t, handler, send.With(email{}))
	require.Equal(t, "boom", first.LastError)
	second := q.RunJob(t, handler, first.ID)
	require.Equal(t, pgwork.StateSucceeded, second.State)
	require.Equal(t, 2, second.Attempt)
	require.Equal(t, 1, charges)
}

func TestRunSaysWhyAJobDidNotStart(t *testing.T) {
	q := open(t)
	var sent []string
	parent := enqueue(t, q, q.Pool(), send.With(email{"parent"}))
	require.Contains(t, failure(t, func(t testing.TB) { q.Run(t, recording(&sent), send.With(email{}).After(parent)) }), "it is blocked")
	other := pgwork.Task[email]{Name: "other"}
	require.Contains(t, failure(t, func(t testing.TB) { q.Run(t, recording(&sent), other.With(email{})) }), `for task "other"`)
	require.Contains(t, failure(t, func(t testing.TB) { q.RunJob(t, recording(&sent), 999) }), "not found")
	require.Empty(t, sent)
}

func TestAdvanceAndMakeDue(t *testing.T) {
	q := open(t)
	var sent []string
	for _, delay := range []time.Duration{2 * time.Hour, time.Hour, 48 * time.Hour} {
		enqueue(t, q, q.Pool(), send.With(email{delay.String()}).Delay(delay))
	}
	q.Advance(t, 30*time.Minute)
	q.Drain(t, recording(&sent))
	require.Empty(t, sent)

	q.Advance(t, 90*time.Minute)
	q.Drain(t, recording(&sent))
	require.Equal(t, []string{"1h0m0s", "2h0m0s"}, sent)

	q.MakeDue(t)
	q.Drain(t, recording(&sent))
	require.Len(t, sent, 3)
}

func TestAdvanceEndsWindows(t *testing.T) {
	q := open(t)
	var sent []string
	require.NoError(t, q.LimitTask(t.Context(), q.Pool(), send.Name, pgwork.Limit{Rate: 1, Per: time.Hour}))
	spec := send.With(email{"a"}).Group("g").UniqueFor("k", time.Hour)
	snoozed := q.Run(t, send.Handler(func(context.Context, *job) error { return pgwork.SnoozeGroup(time.Hour) }), spec)

	q.MakeDue(t)
	q.Drain(t, recording(&sent))
	require.Empty(t, sent)

	q.Advance(t, 2*time.Hour)
	q.Drain(t, recording(&sent))
	require.Equal(t, []string{"a"}, sent)
	require.NotEqual(t, snoozed.ID, enqueue(t, q, q.Pool(), spec))
}

func TestAdvanceReachesARunningWorker(t *testing.T) {
	q := open(t)
	ran, done := make(chan struct{}), make(chan error)
	ctx, stop := context.WithCancel(t.Context())
	go func() {
		done <- q.Work(ctx, nil, send.Handler(func(context.Context, *job) error { ran <- struct{}{}; return nil }))
	}()
	enqueue(t, q, q.Pool(), send.With(email{}).Delay(time.Hour))
	enqueue(t, q, q.Pool(), send.With(email{}))
	<-ran
	q.Advance(t, 2*time.Hour)
	<-ran
	stop()
	require.NoError(t, <-done)
}

func TestRunLeavesTheOtherJobsOfItsGroupReady(t *testing.T) {
	q := open(t)
	var sent []string
	enqueue(t, q, q.Pool(), send.With(email{To: "first"}).Group("g"))
	q.Run(t, recording(&sent), send.With(email{To: "second"}).Group("g"))
	q.Drain(t, recording(&sent))
	require.Equal(t, []string{"second", "first"}, sent)
}
