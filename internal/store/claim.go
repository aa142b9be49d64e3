package store

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork/internal/engine"
)

// Look implements [engine.Store].
func (w *Worker) Look(ctx context.Context, s engine.Survey) (o engine.Outlook, err error) {
	var (
		tasks, groups                  []string
		priorities                     []int64
		dueAts                         []time.Time
		ids                            []int64
		jobDue, markerDue, scheduleDue pgtype.Timestamptz
	)
	err = w.call(ctx, `select tasks, priorities, groups, due_ats, ids, job_due, marker_due, schedule_due, now, cost_ns
		from pgwork.look($1, $2, $3, $4, $5, $6, $7, $8)`, []any{
		w.taskNames, w.scheduleNames, s.Floor,
		column(s.After, func(s engine.Stream) string { return s.Task }),
		column(s.After, func(s engine.Stream) int64 { return s.Priority }),
		column(s.After, func(s engine.Stream) string { return s.Group }),
		s.Below, s.Page,
	}, &tasks, &priorities, &groups, &dueAts, &ids, &jobDue, &markerDue, &scheduleDue, &o.Now, (*int64)(&o.Cost))
	if err != nil {
		return o, err
	}
	o.JobDue, o.MarkerDue, o.ScheduleDue = jobDue.Time, markerDue.Time, scheduleDue.Time
	for i, task := range tasks {
		o.Heads = append(o.Heads, engine.Head{
			Stream:   engine.Stream{Task: task, Priority: priorities[i], Group: groups[i]},
			Position: engine.Position{DueAt: dueAts[i], ID: ids[i]},
		})
	}
	return o, nil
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

// pickArgs returns the six arrays that peek and claim start with.
func pickArgs(picks []engine.Pick, more ...any) []any {
	return append([]any{
		column(picks, func(p engine.Pick) string { return p.Task }),
		column(picks, func(p engine.Pick) int64 { return p.Priority }),
		column(picks, func(p engine.Pick) string { return p.Group }),
		column(picks, func(p engine.Pick) time.Time { return p.From.DueAt }),
		column(picks, func(p engine.Pick) int64 { return p.From.ID }),
		column(picks, func(p engine.Pick) int { return p.Quota }),
	}, more...)
}

// Peek implements [engine.Store].
func (w *Worker) Peek(ctx context.Context, picks []engine.Pick, total int) ([][]engine.Position, error) {
	var (
		numbers []int32
		dueAts  []time.Time
		ids     []int64
	)
	if err := w.call(ctx, `select picks, due_ats, ids from pgwork.peek($1, $2, $3, $4, $5, $6, $7)`,
		pickArgs(picks, total), &numbers, &dueAts, &ids); err != nil {
		return nil, err
	}
	seen := make([][]engine.Position, len(picks))
	for i, n := range numbers {
		seen[n-1] = append(seen[n-1], engine.Position{DueAt: dueAts[i], ID: ids[i]})
	}
	return seen, nil
}

// Claim implements [engine.Store].
func (w *Worker) Claim(ctx context.Context, c engine.Claim) ([]engine.Yield, error) {
	yields := make([]engine.Yield, len(c.Picks))
	tx := w.begin()
	tx.queue(`select pick, lease, id, address, due_at, run_at, created_at, payload, details
		from pgwork.claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)`,
		pickArgs(c.Picks, w.id, w.Lease, c.Total, c.Room, c.MaxBytes, c.Dealt)...,
	).Query(func(rows pgx.Rows) error {
		var (
			pick, lease, id         pgtype.Int8
			address                 pgtype.TID
			dueAt, runAt, createdAt pgtype.Timestamptz
			payload, details        []byte
			slab                    []engine.Job
		)
		dest := []any{&pick, &lease, &id, &address, &dueAt, &runAt, &createdAt, &payload, &details}
		_, err := pgx.ForEachRow(rows, dest, func() error {
			y := &yields[pick.Int64-1]
			if !id.Valid {
				return json.Unmarshal(details, &y.Limit)
			}
			if len(slab) == 0 {
				slab = make([]engine.Job, min(c.Total, 8+len(y.Jobs), 128))
			}
			job := &slab[0]
			slab, y.Jobs = slab[1:], append(y.Jobs, job)
			job.Stream, job.Lease, job.ID, job.Payload = c.Picks[pick.Int64-1].Stream, lease.Int64, id.Int64, payload
			job.Address = int64(address.BlockNumber)<<16 | int64(address.OffsetNumber)
			job.DueAt, job.RunAt, job.CreatedAt = dueAt.Time, cmp.Or(runAt.Time, dueAt.Time), cmp.Or(createdAt.Time, dueAt.Time)
			if details == nil {
				return nil
			}
			d := &engine.Details{Bytes: len(details)}
			job.Details = d
			return json.Unmarshal(details, &[]any{
				&d.Attempts, &d.Crashes, &d.Lane, &d.Key, &d.MaxAttempts, &d.Meta, &d.Tick,
				&d.Parents, &d.ParentsDead, &d.ParentsCanceled, &d.Errors,
			})
		})
		return err
	})
	return yields, tx.commit(ctx)
}

// Accuse implements [engine.Store].
func (w *Worker) Accuse(ctx context.Context, job *engine.Job) (accused bool, err error) {
	err = w.call(ctx, `select pgwork.accuse($1, $2)`, []any{job.ID, job.Lease}, &accused)
	return accused && err == nil, err
}

// Withdrawn implements [engine.Store].
func (w *Worker) Withdrawn(ctx context.Context, ids []int64) (withdrawn []int64, err error) {
	err = w.call(ctx, `select pgwork.withdrawn($1)`, []any{ids}, &withdrawn)
	return withdrawn, err
}
