package store

import (
	"cmp"
	"context"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork/internal/engine"
)

// look has a row for each job that it takes, or else one.
const look = `
	select l.tasks, l.priorities, l.groups, l.due_ats, l.ids, l.job_due, l.marker_due, l.schedule_due, l.now, l.cost_ns, ` + claimColumns + `
	from pgwork.look($1, $2, $3, $4, $5, $6, $7, $8) l
	left join lateral (
		select * from pgwork.claim(l.tasks, l.priorities, l.groups, l.due_ats, l.ids, array[$9::integer], $10, $11, $9, $12, $13, null)
		where $9 > 0 and pg_catalog.cardinality(l.tasks) = 1 and (least(l.job_due, l.marker_due, l.schedule_due) <= l.now) is not true
		offset 0
	) c on true`

// Look implements [engine.Store].
func (w *Worker) Look(ctx context.Context, s engine.Survey) (o engine.Outlook, err error) {
	var (
		tasks, groups                  []string
		priorities, ids                []int64
		dueAts                         []time.Time
		jobDue, markerDue, scheduleDue pgtype.Timestamptz
		row                            claimRow
	)
	take := cmp.Or(s.Take, &engine.Claim{})
	tx := w.begin()
	tx.queue(look, w.taskNames, w.scheduleNames, s.Floor,
		column(s.After, func(s engine.Stream) string { return s.Task }),
		column(s.After, func(s engine.Stream) int64 { return s.Priority }),
		column(s.After, func(s engine.Stream) string { return s.Group }),
		s.Below, s.Page, take.Total, w.id, w.Lease, take.Room, take.MaxBytes,
	).Query(func(rows pgx.Rows) error {
		columns := []any{&tasks, &priorities, &groups, &dueAts, &ids, &jobDue, &markerDue, &scheduleDue, &o.Now, (*int64)(&o.Cost)}
		_, err := pgx.ForEachRow(rows, append(columns, row.columns()...), func() error {
			for i := len(o.Heads); i < len(tasks); i++ {
				o.Heads = append(o.Heads, engine.Head{
					Stream:   engine.Stream{Task: tasks[i], Priority: priorities[i], Group: groups[i]},
					Position: engine.Position{DueAt: dueAts[i], ID: ids[i]},
				})
			}
			if !row.id.Valid && row.details == nil {
				return nil
			}
			o.Taken = cmp.Or(o.Taken, &engine.Yield{})
			return row.addTo(o.Taken, &o.Heads[0].Stream)
		})
		if o.Taken != nil {
			sortJobs(o.Taken.Jobs)
		}
		return err
	})
	err = tx.commit(ctx)
	o.JobDue, o.MarkerDue, o.ScheduleDue = jobDue.Time, markerDue.Time, scheduleDue.Time
	return o, err
}

// Promote implements [engine.Store]. Every fourth call also searches a backlog for urgent jobs.
func (w *Worker) Promote(ctx context.Context, floor time.Time) (n int, err error) {
	urgentToo := w.promotions%4 == 0
	w.promotions++
	err = w.call(ctx, `select pgwork.promote($1, $2, $3)`, []any{w.taskNames, floor, urgentToo}, &n)
	return n, err
}

// Advance implements [engine.Store].
func (w *Worker) Advance(ctx context.Context, floor time.Time) (markers int, busy bool, err error) {
	var n pgtype.Int4
	err = w.call(ctx, `select pgwork.advance($1)`, []any{floor}, &n)
	return int(n.Int32), err == nil && !n.Valid, err
}
