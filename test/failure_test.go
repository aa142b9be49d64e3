package test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"runtime"
	"strings"
	"testing"
	"time"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// Promise 3: an error, a panic or a timeout costs that job one attempt.

// brokenError panics when it is nil.
type brokenError struct{ text string }

func (e *brokenError) Error() string { return e.text }

func TestFailureCostsOneAttemptAndTouchesNoOtherJob(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	huge := strings.Repeat("é", 5<<20)
	cases := []struct {
		stored string
		fail   func(context.Context) error
	}{
		{"boom", func(context.Context) error { return errBoom }},
		{"panic: boom", func(context.Context) error { panic("boom") }},
		{"deadline exceeded", func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() }},
		{"context canceled", func(context.Context) error { return context.Canceled }},
		{"Goexit", func(context.Context) error { runtime.Goexit(); return nil }},
		{"no text", func(context.Context) error { return errors.New("") }},
		{"a\uFFFDb\uFFFDc", func(context.Context) error { return errors.New("a\x00b\xffc") }},
		{"a\uFFFDb\uFFFDc", func(context.Context) error { panic("a\x00b\xffc") }},
		{"xééé", func(context.Context) error { return errors.New("x" + huge) }},
		{"ééé", func(context.Context) error { panic(huge) }},
		{`"{'\u0000`, func(context.Context) error { return errors.New(`"{'\u0000`) }},
	}
	task := pgwork.Task[int]{Name: "mixed", Timeout: 50 * time.Millisecond, Backoff: func(int) time.Duration { return time.Hour }}
	ids := f.addAll(numbered(task, 10*len(cases))...)
	f.drain(pgwork.WorkOptions{Concurrency: 3}, task.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		if job.Payload%10 == 0 {
			return cases[job.Payload/10].fail(ctx)
		}
		return nil
	}))

	assert.Equal(t, len(cases), f.jobsInView(), "every other job has succeeded")
	for i, c := range cases {
		info := f.job(ids[10*i])
		assert.Equal(t, []any{pgwork.StateScheduled, 1}, []any{info.State, info.Attempt}, c.stored)
		assert.Contains(t, info.LastError, c.stored)
		assert.LessOrEqual(t, len(info.LastError), 8<<10)
		assert.True(t, utf8.ValidString(info.LastError))
	}
}

func TestPayloadThatDoesNotDecodeCostsAnAttempt(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	bad := queryOne[int64](f, `select pgwork.add_job('plain', '"text"')`)
	f.add(plainTask.With(1))
	handler, ran := recording(pgwork.Task[int]{Name: "plain", MaxAttempts: 2, Backoff: noBackoff})
	f.drain(pgwork.WorkOptions{}, handler)
	assert.Equal(t, []int{1}, payloadsOf(ran))
	info := f.job(bad)
	assert.Equal(t, []any{pgwork.StateDead, 2}, []any{info.State, info.Attempt})
	assert.Contains(t, info.LastError, "doesn't decode")
}

func TestJobOutOfAttemptsIsDeadAndStaysWithItsErrors(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	var backedOff []int
	task := pgwork.Task[int]{Name: "failing", MaxAttempts: 3, Keep: time.Microsecond, Backoff: func(attempt int) time.Duration {
		backedOff = append(backedOff, attempt)
		return 0
	}}
	handler := task.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		if job.Attempt > 1 {
			assert.Equal(t, fmt.Sprint("failure ", job.Attempt-1), job.LastError)
		}
		return fmt.Errorf("failure %d", job.Attempt)
	})
	id := f.add(task.With(0))
	f.drain(pgwork.WorkOptions{}, handler)
	assert.Equal(t, []int{1, 2}, backedOff)
	longer := f.add(task.With(0).MaxAttempts(12))
	f.drain(pgwork.WorkOptions{}, handler) // whose upkeep passes over the dead job

	info := f.job(id)
	assert.Equal(t, []any{pgwork.StateDead, 3, 3, "failure 3"}, []any{info.State, info.Attempt, info.MaxAttempts, info.LastError})
	require.Len(t, info.Errors, 3)
	for i, e := range info.Errors {
		assert.Equal(t, []any{i + 1, fmt.Sprint("failure ", i+1)}, []any{e.Attempt, e.Error})
		assert.WithinRange(t, e.At, info.CreatedAt, info.FinishedAt.Add(time.Second))
	}
	info = f.job(longer)
	assert.Equal(t, []any{pgwork.StateDead, 12}, []any{info.State, info.Attempt})
	require.Len(t, info.Errors, 10)
	assert.Equal(t, 3, info.Errors[0].Attempt, "the last ten are kept")
}

func TestPermanentErrorEndsAJobAtOnce(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(auditTask.With(0))
	f.drain(pgwork.WorkOptions{}, auditTask.Handler(func(context.Context, *pgwork.Job[int]) error {
		return fmt.Errorf("charging: %w", pgwork.Permanent(errBoom))
	}))
	info := f.job(id)
	assert.Equal(t, []any{pgwork.StateDead, 1, "charging: boom"}, []any{info.State, info.Attempt, info.LastError})
	assert.ErrorIs(t, pgwork.Permanent(errBoom), errBoom)
	assert.NoError(t, pgwork.Permanent(nil))
}

func TestSnoozeSpendsNoAttempt(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(plainTask.With(0).MaxAttempts(1))
	delays := []time.Duration{0, -time.Second, 0, math.MaxInt64}
	f.drain(pgwork.WorkOptions{}, plainTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		assert.Equal(t, 1, job.Attempt)
		err := fmt.Errorf("not yet: %w", pgwork.Snooze(delays[0]))
		delays = delays[1:]
		return err
	}))
	assert.Empty(t, delays)
	info := f.job(id)
	assert.Equal(t, []any{pgwork.StateScheduled, 0, ""}, []any{info.State, info.Attempt, info.LastError})
	assert.Empty(t, f.logs.String())
}

func TestTaskDefaults(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	untimed := pgwork.Task[int]{Name: "untimed", Timeout: -1}
	first, late := f.add(plainTask.With(0)), f.add(plainTask.With(1))
	f.exec(`update pgwork.job set attempts = 23 where id = $1`, late)
	f.add(untimed.With(0))
	f.drain(pgwork.WorkOptions{}, plainTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		deadline, _ := ctx.Deadline()
		assert.WithinDuration(t, time.Now().Add(time.Hour), deadline, time.Minute)
		assert.Equal(t, 25, job.MaxAttempts)
		return errBoom
	}), untimed.Handler(func(ctx context.Context, _ *pgwork.Job[int]) error {
		_, bounded := ctx.Deadline()
		assert.False(t, bounded)
		return nil
	}))
	backoff := func(id int64) time.Duration {
		info := f.job(id)
		return info.RunAt.Sub(info.Errors[0].At)
	}
	assert.InDelta(t, math.E, backoff(first).Seconds(), 0.7)
	assert.InDelta(t, 5.4, backoff(late).Hours(), 0.6)
}

func TestBackoffOrErrorThatPanicsIsAFailureLikeAnyOther(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	task := pgwork.Task[int]{Name: "odd", Backoff: func(int) time.Duration { panic("no such attempt") }}
	ids := f.addAll(numbered(task, 2)...)
	f.drain(pgwork.WorkOptions{}, task.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		return []error{errBoom, (*brokenError)(nil)}[job.Payload]
	}))
	assert.Contains(t, f.job(ids[0]).LastError, "no such attempt")
	assert.Contains(t, f.job(ids[1]).LastError, "nil pointer")
}

func TestHandlersThatIgnoreTheirTimeoutAreReported(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	task := pgwork.Task[int]{Name: "deaf", Timeout: 100 * time.Millisecond}
	handler, runs := holding(t, task)
	ids := f.addAll(numbered(task, 2)...)
	w := f.start(pgwork.WorkOptions{Concurrency: 2}, handler)
	w.awaitStatus("stuck", func(s pgwork.Status) bool { return assert.ObjectsAreEqual(ids, s.Stuck) })
	for _, id := range ids {
		assert.Contains(t, f.logs.String(), fmt.Sprintf("task=deaf id=%d\n", id))
		receive(t, runs).finish(nil)
	}
	w.awaitStatus("free", func(s pgwork.Status) bool { return s.Running == 0 && len(s.Stuck) == 0 })
}

func TestLogsNameFailuresButNeverAPayload(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	const secret = "4111111111111111111111"
	text := pgwork.Task[string]{Name: "text", MaxAttempts: 2, Backoff: noBackoff}
	f.add(text.With(secret).Meta("card", secret))
	f.exec(`select pgwork.add_job('plain', $1, max_attempts => 1)`, secret) // the decoder's error quotes it
	f.drain(pgwork.WorkOptions{}, succeeding(plainTask), text.Handler(func(_ context.Context, job *pgwork.Job[string]) error {
		if job.Attempt == 1 {
			return errBoom
		}
		panic(errBoom)
	}))
	logs := f.logs.String()
	assert.Equal(t, 1, strings.Count(logs, "level=WARN"))
	assert.Equal(t, 2, strings.Count(logs, "level=ERROR"))
	assert.Contains(t, logs, "task=text id=1 attempt=1")
	assert.NotContains(t, logs, secret)
}
