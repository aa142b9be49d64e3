package test

import (
	"context"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

func declaring(schedules ...pgwork.Schedule) pgwork.WorkOptions {
	return pgwork.WorkOptions{Schedules: schedules, PollInterval: time.Hour}
}

// yearly won't tick by itself during a test, so that [fixture.missTicks] decides.
func yearly(name string, job pgwork.Spec) pgwork.Schedule {
	return pgwork.Schedule{Name: name, Cron: "@every 8760h", Spec: job}
}

const scheduleYear = 8760 * time.Hour

// missTicks makes it as if no worker had run over the last n ticks of every yearly schedule.
func (f *fixture) missTicks(n int) {
	f.t.Helper()
	f.exec(`update pgwork.schedule set next_at = next_at - $1::int * interval '8760 hours'`, n)
}

func (f *fixture) setSchedule(s pgwork.Schedule) {
	f.t.Helper()
	require.NoError(f.t, f.SetSchedule(f.ctx, f.pool, s))
}

// ticksMade runs a worker for another task until it is idle, and returns the ticks of taskA's jobs.
func (f *fixture) ticksMade(declared ...pgwork.Schedule) []time.Time {
	f.t.Helper()
	handler, _ := recording(taskB)
	f.drain(declaring(declared...), handler)
	return queryOne[[]time.Time](f, `select array_agg(tick order by id) from pgwork.jobs where task = 'a'`)
}

func TestScheduleMakesOneJobATickThroughHandovers(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	// With a Backfill, a stalled machine skips no tick either.
	opts := declaring(pgwork.Schedule{Name: "s", Cron: "@every 1s", Backfill: time.Hour, Spec: taskA.With(0).Lane("in order")})
	handler, ran := recording(taskA)
	workers := []*testWorker{f.start(opts, handler), f.start(opts, handler), f.start(opts, handler)}
	last := receive(t, ran).Tick
	for i, w := range workers {
		time.Sleep(time.Until(last.Add(980 * time.Millisecond))) // just before the next tick
		if w.stop(); i == len(workers)-1 {
			f.start(opts, handler)
		}
		tick := receive(t, ran).Tick
		require.Equal(t, time.Second, tick.Sub(last))
		last = tick
	}
}

func TestScheduleCatchesUpAsBackfillSays(t *testing.T) {
	t.Parallel()
	for backfill, want := range map[time.Duration]int{0: 1, 2 * scheduleYear: 2, 10 * scheduleYear: 3} {
		t.Run(fmt.Sprint(backfill), func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			s := yearly("s", taskA.With(0))
			s.Backfill = backfill
			require.Empty(t, f.ticksMade(s), "a new schedule has missed nothing")
			f.missTicks(3)
			require.Empty(t, f.ticksMade(), "no live worker declares it")
			ticks := f.ticksMade(s)
			require.Len(t, ticks, want)
			for i, tick := range slices.Backward(ticks) {
				require.EqualValues(t, want-1-i, time.Since(tick)/scheduleYear)
			}
			require.Equal(t, ticks, f.ticksMade(s))
		})
	}
}

func TestScheduleFollowsItsZoneThroughClockChanges(t *testing.T) {
	t.Parallel()
	losAngeles, err := time.LoadLocation("America/Los_Angeles")
	require.NoError(t, err)
	for _, c := range []struct {
		cron, first string
		want        []string
	}{
		{"0 2 8-10 3 *", "2025-03-08T02:00:00-08:00", []string{"08 02:00 PST", "09 03:00 PDT", "10 02:00 PDT"}},
		{"30 1 1-3 11 *", "2025-11-01T01:30:00-07:00", []string{"01 01:30 PDT", "02 01:30 PDT", "03 01:30 PST"}},
		{"0 * 2 11 *", "2025-11-02T00:00:00-07:00", []string{"02 00:00 PDT", "02 01:00 PDT", "02 01:00 PST", "02 02:00 PST"}},
	} {
		f := newFixture(t)
		f.setSchedule(pgwork.Schedule{Name: "s", Cron: c.cron, Location: losAngeles, Backfill: 100 * scheduleYear, Spec: taskA.With(0)})
		f.exec(`update pgwork.schedule set next_at = $1::text::timestamptz`, c.first)
		var got []string
		for _, tick := range f.ticksMade() {
			got = append(got, tick.In(losAngeles).Format("02 15:04 MST"))
		}
		require.GreaterOrEqual(t, len(got), len(c.want))
		require.Equal(t, c.want, got[:len(c.want)])
	}
}

func TestScheduleJobKeepsItsSpecAndTickOnEveryAttempt(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.setSchedule(yearly("s", taskA.With(7).Lane("l").Group("g").Unique("k").Priority(3).MaxAttempts(2).Meta("m", "v")))
	f.missTicks(1)
	runs := f.holdRuns(taskA)
	first := f.nextRun(runs, 7)
	require.Equal(t, []any{"l", "g", "k", 3, 2, "v"}, []any{first.Lane, first.Group, first.Key, first.Priority, first.MaxAttempts, first.Meta["m"]})
	require.Zero(t, first.Tick.Unix()%int64(scheduleYear.Seconds()))
	first.finish(errAttempt)
	require.Equal(t, first.Tick, f.nextRun(runs, 7).Tick)
	require.True(t, first.Tick.Equal(f.job(first.ID).Tick))
}

func TestScheduleFollowsTheNewestDeclaration(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, ran := recording(taskA)
	f.start(declaring(yearly("s", taskA.With(1))), handler).listening()
	f.start(declaring(pgwork.Schedule{Name: "s", Cron: "@every 1s", Spec: taskA.With(2)}), handler).listening()
	for range 2 {
		require.Equal(t, 2, receive(t, ran).Payload)
	}
}

func TestScheduleMadeAtRunTimeStaysUntilRemoved(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, ran := recording(taskA)
	f.start(neverPolling, handler).listening()
	tx := f.begin()
	require.NoError(t, f.SetSchedule(f.ctx, tx, pgwork.Schedule{Name: "rolled back", Cron: "@every 1s", Spec: taskA.With(0)}))
	require.NoError(t, tx.Rollback(f.ctx))
	f.setSchedule(pgwork.Schedule{Name: "s", Cron: "@every 1s", Spec: taskA.With(1)})
	require.Equal(t, 1, receive(t, ran).Payload)
	require.NoError(t, f.RemoveSchedule(f.ctx, f.pool, "s"))
	require.ErrorIs(t, f.RemoveSchedule(f.ctx, f.pool, "s"), pgwork.ErrNotFound)
	require.Zero(t, queryOne[int](f, `select count(*) from pgwork.schedule`))
}

func TestScheduleSetAgainKeepsOrResetsItsNextTick(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.setSchedule(yearly("same times", taskA.With(1)))
	f.setSchedule(yearly("other times", taskA.With(2)))
	f.missTicks(1)
	f.setSchedule(yearly("same times", taskA.With(3)))
	f.setSchedule(pgwork.Schedule{Name: "other times", Cron: "@every 8761h", Spec: taskA.With(4)})
	require.Equal(t, []int{3}, f.payloadsRun(oneAtATime))
}

func TestSchedulesBeyondOnePageAllFireOnce(t *testing.T) {
	t.Parallel()
	const schedules = 600
	f := newFixture(t)
	tx := f.begin()
	for i := range schedules {
		require.NoError(t, f.SetSchedule(f.ctx, tx, yearly(fmt.Sprint(i), keptTask.With(i))))
	}
	require.NoError(t, tx.Commit(f.ctx))
	f.missTicks(1)
	handler, _ := recording(keptTask)
	for range 3 {
		f.start(neverPolling, handler)
	}
	f.awaitSQL(`select bool_and(next_at > now()) from pgwork.schedule`)
	require.Equal(t, countTo(schedules), queryOne[[]int](f, `select array_agg(payload::text::int order by payload::text::int) from pgwork.jobs`))
}

func TestScheduleWhoseKeyIsLockedHoldsUpNothingElse(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.setSchedule(yearly("keyed", taskA.With(1).Unique("k")))
	f.setSchedule(yearly("plain", taskA.With(2)))
	f.missTicks(1)
	tx := f.begin()
	f.addIn(tx, taskA.With(0).Unique("k"))
	runs := f.holdRuns(taskA)
	f.nextRun(runs, 2)
	require.NoError(t, tx.Rollback(f.ctx))
	f.nextRun(runs, 1)
}

func TestScheduleBadInputNamesTheScheduleAndField(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	good := taskA.With(0)
	bad := map[string][]pgwork.Schedule{
		"Backfill":     {{Cron: "@daily", Backfill: -1, Spec: good}},
		"StampPayload": {{Cron: "@daily", StampPayload: true, Spec: good}},
		"Spec": {
			{Cron: "@daily"}, {Cron: "@daily", Spec: good.Lane("")},
			{Cron: "@daily", Spec: good.At(time.Now())}, {Cron: "@daily", Spec: good.After(1)},
		},
	}
	for _, cron := range []string{"", "TZ=UTC", "*/0 * * * *", "0 0 30 2 *", "* * * *", "60 * * * *", "@every 1ms"} {
		bad["Cron"] = append(bad["Cron"], pgwork.Schedule{Cron: cron, Spec: good})
	}
	handler := taskA.Handler(func(context.Context, *pgwork.Job[int]) error { return nil })
	work := func(schedules ...pgwork.Schedule) error {
		return f.WorkUntilIdle(f.ctx, new(declaring(schedules...)), handler)
	}
	for field, schedules := range bad {
		for _, s := range schedules {
			s.Name = "nightly"
			for _, err := range []error{f.SetSchedule(f.ctx, f.pool, s), work(s)} {
				assert.ErrorIs(t, err, pgwork.ErrInvalid)
				assert.ErrorContains(t, err, `"nightly": `+field)
			}
		}
	}
	for _, name := range badNames {
		assert.ErrorIs(t, f.SetSchedule(f.ctx, f.pool, yearly(name, good)), pgwork.ErrInvalid)
		assert.ErrorIs(t, f.RemoveSchedule(f.ctx, f.pool, name), pgwork.ErrInvalid)
	}
	assert.ErrorContains(t, work(yearly("s", good), yearly("s", good)), "declared twice")
	require.Zero(t, queryOne[int](f, `select count(*) from pgwork.schedule`))
}
