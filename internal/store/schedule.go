package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork/internal/engine"
)

// Schedule is a stored schedule.
type Schedule struct {
	Name       string
	Revision   int64
	Cron, Zone string
	Backfill   time.Duration
	NextAt     time.Time
	Job        engine.NewJob
	Stamp      bool
}

// NewSchedule is a schedule to store. Next gives its first tick.
type NewSchedule struct {
	Schedule
	Next func(after time.Time) time.Time
}

const setSchedule = `select true from pgwork.set_schedule($1, $2, $3, $4, $5::bigint * interval '1 microsecond',
	$6, $7, $8::text::json, $9::text::jsonb, $10)`

func (s NewSchedule) args(declared bool, now time.Time) []any {
	return []any{
		s.Name, declared, s.Cron, s.Zone, s.Backfill.Microseconds(), s.Next(now),
		s.Job.Task, s.Job.Payload, nullIfZero(s.Job.Options), s.Stamp,
	}
}

// SetSchedule stores a schedule that any worker fires.
func (c *Client) SetSchedule(ctx context.Context, db DB, s NewSchedule) error {
	now, err := scalar[time.Time](ctx, c, db, `select pg_catalog.clock_timestamp()`)
	if err == nil {
		_, err = scalar[bool](ctx, c, db, setSchedule, s.args(false, now)...)
	}
	return err
}

// RemoveSchedule reports whether there was one.
func (c *Client) RemoveSchedule(ctx context.Context, db DB, name string) (bool, error) {
	return scalar[bool](ctx, c, db, `select pgwork.remove_schedule($1)`, name)
}

// DueSchedules returns some of the schedules that fell due since floor, and the time.
func (w *Worker) DueSchedules(ctx context.Context, floor time.Time) (due []Schedule, now time.Time, err error) {
	tx := w.begin()
	tx.queue(`select name, revision, cron, zone, (extract(epoch from backfill) * 1e9)::bigint, next_at,
		task, payload::text, coalesce(options::text, ''), stamp, now
		from pgwork.due_schedules($1, $2, 500, 8000000)`, w.scheduleNames, floor).Query(func(rows pgx.Rows) error {
		var s Schedule
		_, err := pgx.ForEachRow(rows, []any{
			&s.Name, &s.Revision, &s.Cron, &s.Zone, (*int64)(&s.Backfill), &s.NextAt,
			&s.Job.Task, &s.Job.Payload, &s.Job.Options, &s.Stamp, &now,
		}, func() error {
			due = append(due, s)
			return nil
		})
		return err
	})
	err = tx.commit(ctx)
	return due, now, err
}

// Firing moves a schedule, as it was read, on to NextAt.
type Firing struct {
	Schedule
	Ticks []engine.NewJob
}

// Fire enqueues the ticks of those schedules that nobody has changed since they were read, and
// returns how many those were.
func (w *Worker) Fire(ctx context.Context, firings []Firing) (moved int, err error) {
	var owners []int64
	var jobs []engine.NewJob
	for _, f := range firings {
		for _, job := range f.Ticks {
			owners, jobs = append(owners, f.Revision), append(jobs, job)
		}
	}
	tasks, payloads, options := jobColumns(jobs)
	err = w.call(ctx, `select pgwork.fire_schedules($1, $2, $3, $4, $5, $6, $7)`, []any{
		column(firings, func(f Firing) string { return f.Name }),
		column(firings, func(f Firing) int64 { return f.Revision }),
		column(firings, func(f Firing) time.Time { return f.NextAt }),
		owners, tasks, payloads, options,
	}, &moved)
	if !HasCode(err, codeLockTimeout, codeDeadlock) {
		return moved, err
	}
	if len(firings) == 1 { // an application holds its key, so it stays due
		return 0, nil
	}
	if moved, err = w.Fire(ctx, firings[:len(firings)/2]); err != nil {
		return moved, err
	}
	rest, err := w.Fire(ctx, firings[len(firings)/2:])
	return moved + rest, err
}
