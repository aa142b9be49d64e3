package store

import (
	"context"
	"slices"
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

// args are those of a schedule whose first tick is the one after a given time.
func (s NewSchedule) args(after time.Time) []arg {
	return []arg{
		{"name", s.Name}, {"cron", s.Cron}, {"zone", s.Zone},
		{"backfill" + fromMicroseconds, s.Backfill.Microseconds()}, {"next_at", s.Next(after)}, {"task", s.Job.Task},
		{"payload::text::json", s.Job.Payload}, {"options::text::jsonb", nullIfZero(s.Job.Options)}, {"stamp", s.Stamp},
	}
}

// SetSchedule stores a schedule that any worker fires.
func (c *Client) SetSchedule(ctx context.Context, db DB, s NewSchedule) error {
	// A number reads the same under every datestyle.
	now, err := scalar[int64](ctx, c, db, `select (extract(epoch from pg_catalog.clock_timestamp()) * 1e6)::bigint`)
	if err == nil {
		_, err = call[bool](ctx, c, db, "true", "set_schedule", append(s.args(time.UnixMicro(now)), arg{"declared", false}))
	}
	return err
}

// RemoveSchedule reports whether there was one.
func (c *Client) RemoveSchedule(ctx context.Context, db DB, name string) (bool, error) {
	return scalar[bool](ctx, c, db, `select pgwork.remove_schedule($1)`, name)
}

// DueSchedules returns the time, and schedules that fell due since floor, up to a page and a number of bytes.
// It leaves out any whose declaration has lapsed, and declares that again.
func (w *Worker) DueSchedules(ctx context.Context, floor time.Time, page, maxBytes int) (due []Schedule, now time.Time, err error) {
	var s Schedule
	names, fields := columnsOf([]arg{
		{"name", &s.Name}, {"revision", &s.Revision}, {"cron", &s.Cron}, {"zone", &s.Zone},
		{"(extract(epoch from backfill) * 1e9)::bigint", (*int64)(&s.Backfill)}, {"next_at", &s.NextAt}, {"task", &s.Job.Task},
		{"payload::text", &s.Job.Payload}, {"coalesce(options::text, '')", &s.Job.Options}, {"stamp", &s.Stamp}, {"now", &now},
	})
	tx := w.begin()
	tx.call(names, "due_schedules", []arg{
		{"own_schedules", w.scheduleNames}, {"floor", floor}, {"page", page}, {"max_bytes", maxBytes},
	}).Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, fields, func() error {
			due = append(due, s)
			return nil
		})
		return err
	})
	lapsed := w.queueLapsed(tx)
	if err := tx.commit(ctx); err != nil {
		return nil, now, err
	}
	due = slices.DeleteFunc(due, func(s Schedule) bool { return lapsed[s.Name] != nil })
	return due, now, w.redeclare(ctx, lapsed)
}

// Firing moves a schedule, as it was read, on to NextAt.
type Firing struct {
	Schedule
	Ticks []engine.NewJob
}

// Fire enqueues the ticks of those schedules that nobody has changed since they were read, and
// returns how many those were. After [engine.ErrLocked] it has done nothing.
func (w *Worker) Fire(ctx context.Context, firings []Firing) (moved int, err error) {
	var owners []int64
	var jobs []engine.NewJob
	for _, f := range firings {
		for _, job := range f.Ticks {
			owners, jobs = append(owners, f.Revision), append(jobs, job)
		}
	}
	tasks, payloads, options := jobColumns(jobs)
	tx := w.begin()
	tx.call("*", "fire_schedules", []arg{
		{"names", column(firings, func(f Firing) string { return f.Name })},
		{"revisions", column(firings, func(f Firing) int64 { return f.Revision })},
		{"next_ats", column(firings, func(f Firing) time.Time { return f.NextAt })},
		{"owners", owners}, {"tasks", tasks}, {"payloads", payloads}, {"options", options},
	}).QueryRow(into(&moved))
	if err := tx.commit(ctx); err != nil {
		return 0, err
	}
	return moved, nil
}

// Misfire is a schedule, as it was read, and why it can't fire.
type Misfire struct {
	Schedule
	Error string
}

// Postpone puts off the next try of those schedules that nobody has changed, and returns how many those were.
func (w *Worker) Postpone(ctx context.Context, misfires []Misfire) (int, error) {
	return result[int](ctx, w, "postpone_schedules", []arg{
		{"names", column(misfires, func(m Misfire) string { return m.Name })},
		{"revisions", column(misfires, func(m Misfire) int64 { return m.Revision })},
		{"errors", column(misfires, func(m Misfire) string { return w.encoding.escape(m.Error) })},
	})
}
