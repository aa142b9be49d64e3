package test

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

// Schedules after downtime, after deploys that are taken back, and beside ones that can't fire.

func TestScheduleBackfillsEveryTickInPages(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.setSchedule(pgwork.Schedule{Name: "s", Cron: "@hourly", Backfill: 2 * scheduleYear, Spec: taskA.With(0)})
	first := queryOne[time.Time](f, `select next_at from pgwork.schedule`).Add(-scheduleYear)
	f.missTicks(1)
	ticks := f.ticksMade()
	require.GreaterOrEqual(t, len(ticks), 8760)
	for i, tick := range ticks {
		require.Equal(t, time.Duration(i)*time.Hour, tick.Sub(first))
	}
	assert.LessOrEqual(t, queryOne[int](f, `select max(n) from (select count(*) from pgwork.job group by created_at) page (n)`), 2000)
}

// newerRelease declares the schedule "s" for a task of its own, and task "a" with other settings.
func newerRelease(ctx context.Context, q *pgwork.Queue, _ []string) error {
	opts := declaring(pgwork.Schedule{Name: "s", Cron: "@yearly", Spec: taskB.With(0)})
	opts.Lease = 2 * time.Second
	a, _ := recording(pgwork.Task[int]{Name: "a", MaxAttempts: 3})
	b, _ := recording(taskB)
	return q.Work(ctx, &opts, a, b)
}

var newerReleaseChild = registerChild("newer release", newerRelease)

func TestDeclarationsFollowTheNewestLiveWorker(t *testing.T) {
	t.Parallel()
	for _, end := range []string{"stops", "dies"} {
		t.Run(end, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			declared := func(scheduleTask string, maxAttempts int) {
				t.Helper()
				f.awaitSQL(`select (s.task::text, t.max_attempts) = ($1, $2) from pgwork.schedule s, pgwork.task t where t.name = 'a'`,
					scheduleTask, maxAttempts)
			}
			for _, release := range []int{1, 2} {
				opts := declaring(pgwork.Schedule{Name: "s", Cron: "@every 1s", Spec: taskA.With(release)})
				opts.Lease = 4 * time.Second
				handler, _ := recording(pgwork.Task[int]{Name: "a", MaxAttempts: 10 * release})
				f.start(opts, handler).listening()
			}

			if end == "dies" {
				child := f.spawn(newerReleaseChild)
				declared("b", 3)
				child.kill()
			} else {
				ctx, stop := context.WithCancel(f.ctx)
				stopped := make(chan error)
				go func() { stopped <- newerRelease(ctx, f.Queue, nil) }()
				declared("b", 3)
				stop()
				require.NoError(t, receive(t, stopped))
			}
			declared("a", 20)
			f.awaitSQL(`select payload::text = '2' from pgwork.schedule`)
			tick := queryOne[time.Time](f, `select next_at from pgwork.schedule`)
			f.awaitSQL(`select next_at > $1 from pgwork.schedule`, tick)
		})
	}
}

func TestTickThatIsDueFollowsALiveDeclaration(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, ran := recording(taskA)
	f.start(declaring(yearly("s", taskA.With(1))), handler).listening()
	other, _ := recording(taskB)
	f.drain(declaring(pgwork.Schedule{Name: "s", Cron: "@every 17520h", Spec: taskB.With(2)}), other)
	f.missTicks(2)
	f.exec(`select pgwork.notify('')`)
	assert.Equal(t, 1, receive(t, ran).Payload)
	assert.Zero(t, queryOne[int](f, `select count(*) from pgwork.jobs where task = 'b'`))
}

// refusing returns the same queue with middleware that refuses taskB's jobs while the switch is on.
func (f *fixture) refusing(on *atomic.Bool) *fixture {
	refuse := func(ctx context.Context, jobs []pgwork.Spec, next pgwork.EnqueueFunc) ([]pgwork.Receipt, error) {
		if on.Load() && jobs[0].Task() == taskB.Name {
			return nil, errors.New("no such tenant")
		}
		return next(ctx, jobs)
	}
	return openFixture(f.t, f.url, pgwork.Options{Middleware: []pgwork.Middleware{{Enqueue: refuse}}})
}

func TestSchedulesThatCannotFireBackOffAndHoldUpNoOther(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tx := f.begin()
	for i := range 500 {
		require.NoError(t, f.SetSchedule(f.ctx, tx, yearly(fmt.Sprint(i), taskB.With(i))))
	}
	require.NoError(t, tx.Commit(f.ctx))
	f.missTicks(1)
	owed := queryOne[time.Time](f, `select min(next_at) from pgwork.schedule`)
	f.setSchedule(pgwork.Schedule{Name: "healthy", Cron: "@every 1s", Spec: taskA.With(0)})
	var refuses atomic.Bool
	refuses.Store(true)
	handler, ran := recording(taskA)
	f.refusing(&refuses).start(neverPolling, handler)
	receive(t, ran)

	f.awaitSQL(`select count(*) = 500 from pgwork.schedule where failures >= 3 and next_at > now()`)
	page, err := admin.New(f.Queue).Schedules(f.ctx, admin.PageOptions{Limit: 1})
	require.NoError(t, err)
	failing := page.Items[0]
	assert.Equal(t, "no such tenant", failing.LastError)
	assert.Less(t, failing.Failures, 9, "nine tries take over a minute")
	assert.True(t, owed.Equal(failing.NextAt))
	assert.WithinDuration(t, time.Now(), *failing.RetryAt, time.Minute)

	refuses.Store(false)
	f.awaitSQL(`select count(*) = 500 from pgwork.jobs where task = 'b' and tick = $1`, owed)
	assert.Zero(t, queryOne[int](f, `select count(*) from pgwork.schedule where failures > 0 or error is not null`))
}

func TestScheduleThatTheDatabaseRefusesHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.exec(`alter table pgwork.job add constraint no_b check (task <> 'b')`)
	f.setSchedule(yearly("refused", taskB.With(0)))
	f.setSchedule(yearly("healthy", taskA.With(0)))
	f.missTicks(1)
	assert.Len(t, f.ticksMade(), 1)
	assert.Contains(t, queryOne[string](f, `select error from pgwork.schedule where name = 'refused'`), "no_b")
}

func TestLastingUpkeepErrorStopsNeitherClaimsNorOtherUpkeep(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.setSchedule(yearly("s", taskA.With(0)))
	f.missTicks(1)
	f.exec(`create function refuse() returns trigger language plpgsql as $$ begin raise 'not today'; end $$;
		create trigger refuse before update on pgwork.schedule execute function refuse()`)
	handler, ran := recording(taskA)
	f.start(neverPolling, handler).listening()
	for i, job := range []pgwork.Spec{taskA.With(1), taskA.With(2).Delay(50 * time.Millisecond), taskA.With(3).Lane("l")} {
		f.add(job)
		assert.Equal(t, i+1, receive(t, ran).Payload)
	}
	f.exec(`create or replace function refuse() returns trigger language plpgsql as $$ begin return null; end $$`)
	assert.Equal(t, 0, receive(t, ran).Payload)
}

// A worker of the last release, as after a rollback, doesn't say that a declaration is its own.
func TestUnsignedDeclarationStandsWhileANewerWorkerListsIt(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, ran := recording(taskA)
	f.start(declaring(yearly("s", taskA.With(1))), handler).listening()
	f.exec(`select pgwork.register_worker('newer', 'host', 1, '{a}', '{s}', 1, '1 hour'),
		pgwork.set_schedule('s', true, '@every 1s', 'UTC', '0', now(), 'a', '2', null, false)`)
	for range 2 {
		assert.Equal(t, 2, receive(t, ran).Payload)
	}
	f.exec(`select pgwork.unregister_worker('newer')`)
	f.awaitSQL(`select payload::text = '1' from pgwork.schedule`)
}
