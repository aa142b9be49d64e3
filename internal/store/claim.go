package store

import (
	"cmp"
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork/internal/engine"
)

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
	numbers := make(map[engine.Stream]int, len(c.Picks))
	for i, pick := range c.Picks {
		numbers[*pick.Stream] = i
	}
	tx := w.begin()
	tx.queue(`select `+claimColumns+` from pgwork.claim($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12) c`,
		pickArgs(c.Picks, w.id, w.Lease, c.Total, c.Room, c.MaxBytes, c.Dealt)...,
	).Query(func(rows pgx.Rows) error {
		var row claimRow
		_, err := pgx.ForEachRow(rows, row.columns(), func() error {
			i := 0
			if row.task != nil {
				i = numbers[engine.Stream{Task: string(row.task), Priority: row.priority.Int64, Group: string(row.group)}]
			}
			return row.addTo(&yields[i], c.Picks[i].Stream)
		})
		for _, y := range yields {
			sortJobs(y.Jobs)
		}
		return err
	})
	return yields, tx.commit(ctx)
}

func sortJobs(jobs []*engine.Job) {
	slices.SortFunc(jobs, func(a, b *engine.Job) int { return a.Compare(b.Position) })
}

const claimColumns = `c.task, c.priority, c.group_name, c.lease, c.id, c.address, c.due_at, c.run_at, c.created_at,
	c.payload, c.lane, c.details`

// claimRow reads claimColumns. Its DriverBytes last until the next row is read.
type claimRow struct {
	task, group, lane       pgtype.DriverBytes
	priority, lease, id     pgtype.Int8
	address                 pgtype.TID
	dueAt, runAt, createdAt pgtype.Timestamptz
	payload, details        []byte

	slab []engine.Job // jobs are allocated many at a time
}

func (r *claimRow) columns() []any {
	return []any{&r.task, &r.priority, &r.group, &r.lease, &r.id, &r.address, &r.dueAt, &r.runAt, &r.createdAt, &r.payload, &r.lane, &r.details}
}

// addTo adds the row's job to a yield, or what it says of a limit.
func (r *claimRow) addTo(y *engine.Yield, stream *engine.Stream) error {
	if !r.id.Valid {
		return json.Unmarshal(r.details, &y.Limit)
	}
	if len(r.slab) == 0 {
		r.slab = make([]engine.Job, min(1+len(y.Jobs), 128))
	}
	job := &r.slab[0]
	r.slab, y.Jobs, job.Stream = r.slab[1:], append(y.Jobs, job), stream
	job.Lease, job.ID, job.Payload = r.lease.Int64, r.id.Int64, r.payload
	job.Address = int64(r.address.BlockNumber)<<16 | int64(r.address.OffsetNumber)
	job.DueAt, job.CreatedAt = r.dueAt.Time, cmp.Or(r.createdAt.Time, r.dueAt.Time)
	job.RunAt = cmp.Or(r.runAt.Time, job.CreatedAt)
	if r.lane == nil && r.details == nil {
		return nil
	}
	d := &engine.Details{Lane: string(r.lane), Bytes: len(r.lane) + len(r.details)}
	if job.Details = d; r.details == nil {
		return nil
	}
	return json.Unmarshal(r.details, &[]any{
		&d.Attempts, &d.Crashes, &d.Key, &d.MaxAttempts, &d.Meta, &d.Tick,
		&d.Parents, &d.ParentsDead, &d.ParentsCanceled, &d.Errors,
	})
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
