package store

import (
	"context"
	"encoding/json"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/planner"
)

// Look implements [engine.Store].
func (w *Worker) Look(ctx context.Context, s planner.Survey, floor time.Time) (o engine.Outlook, err error) {
	var (
		tasks, groups                  []string
		priorities, ids                []int64
		dueAts                         []time.Time
		jobDue, markerDue, scheduleDue pgtype.Timestamptz
	)
	tx := w.begin()
	names, fields := columnsOf([]arg{
		{"tasks", &tasks}, {"priorities", &priorities}, {"groups", &groups}, {"due_ats", &dueAts}, {"ids", &ids},
		{"job_due", &jobDue}, {"marker_due", &markerDue}, {"schedule_due", &scheduleDue}, {"now", &o.Now}, {"cost_ns", (*int64)(&o.Cost)},
	})
	tx.call(names, "look", []arg{
		{"own_tasks", w.taskNames}, {"own_schedules", w.scheduleNames}, {"floor", floor},
		{"surveyed", column(s.After, func(s planner.Stream) string { return s.Task })},
		{"after_priorities", column(s.After, func(s planner.Stream) int64 { return s.Priority })},
		{"after_groups", column(s.After, func(s planner.Stream) string { return s.Group })},
		{"below", s.Below}, {"page", s.Page},
	}).QueryRow(into(fields...))
	if err := tx.commit(ctx); err != nil {
		return o, err
	}
	for i, task := range tasks {
		o.Heads = append(o.Heads, planner.Head{
			Stream:   planner.Stream{Task: task, Priority: priorities[i], Group: groups[i]},
			Position: planner.Position{DueAt: dueAts[i], ID: ids[i]},
		})
	}
	o.Due = engine.Due{Job: jobDue.Time, Marker: markerDue.Time, Schedule: scheduleDue.Time}
	return o, nil
}

// pickArgs returns the arguments that peek and claim_jobs share, and then the others.
func pickArgs(picks []planner.Pick, quotas string, others ...arg) []arg {
	return append([]arg{
		{"tasks", column(picks, func(p planner.Pick) string { return p.Task })},
		{"priorities", column(picks, func(p planner.Pick) int64 { return p.Priority })},
		{"groups", column(picks, func(p planner.Pick) string { return p.Group })},
		{"from_due_ats", column(picks, func(p planner.Pick) time.Time { return p.From.DueAt })},
		{"from_ids", column(picks, func(p planner.Pick) int64 { return p.From.ID })},
		{quotas, column(picks, func(p planner.Pick) int { return p.Quota })},
	}, others...)
}

// Peek implements [engine.Store].
func (w *Worker) Peek(ctx context.Context, picks []planner.Pick, total int) ([][]planner.Position, error) {
	var (
		numbers []int32
		dueAts  []time.Time
		ids     []int64
	)
	tx := w.begin()
	tx.call("picks, due_ats, ids", "peek", pickArgs(picks, "depths", arg{"total", total})).QueryRow(into(&numbers, &dueAts, &ids))
	if err := tx.commit(ctx); err != nil {
		return nil, err
	}
	seen := make([][]planner.Position, len(picks))
	for i, n := range numbers {
		seen[n-1] = append(seen[n-1], planner.Position{DueAt: dueAts[i], ID: ids[i]})
	}
	return seen, nil
}

// Claim implements [engine.Store].
func (w *Worker) Claim(ctx context.Context, c planner.Claim) ([]engine.Yield, error) {
	yields := make([]engine.Yield, len(c.Picks))
	numbers := make(map[planner.Stream]int, len(c.Picks))
	for i, pick := range c.Picks {
		numbers[pick.Stream] = i
	}
	var row claimRow
	names, fields := row.columns()
	tx := w.begin()
	tx.call(names, "claim_jobs", pickArgs(c.Picks, "quotas",
		arg{"worker_id", w.id}, arg{"lease_for", w.Lease}, arg{"total", c.Total}, arg{"room", c.Room},
		arg{"max_bytes", c.MaxBytes}, arg{"job_order", c.Order},
	)).Query(func(rows pgx.Rows) error {
		i := 0
		_, err := pgx.ForEachRow(rows, fields, func() error {
			if !row.isOf(&c.Picks[i].Stream) {
				i = numbers[planner.Stream{Task: string(row.task), Priority: row.priority.Int64, Group: string(row.group)}]
			}
			return row.addTo(&yields[i], &c.Picks[i].Stream)
		})
		for _, y := range yields {
			slices.SortFunc(y.Jobs, func(a, b *engine.Job) int { return a.Compare(b.Position) })
		}
		return err
	})
	return yields, tx.commit(ctx)
}

// claimRow is a row of claim_jobs. Its DriverBytes last until the next row is read.
type claimRow struct {
	task, group, lane, crashRecord pgtype.DriverBytes
	priority, lease, id, attempts  pgtype.Int8
	address                        pgtype.TID
	dueAt, runAt, createdAt        pgtype.Timestamptz
	payload, details               []byte

	spare []engine.Job // jobs are allocated many at a time
}

func (r *claimRow) columns() (names string, fields []any) {
	return columnsOf([]arg{
		{"task", &r.task}, {"priority", &r.priority}, {"group_name", &r.group}, {"lease", &r.lease}, {"id", &r.id},
		{"address", &r.address}, {"due_at", &r.dueAt}, {"run_at", &r.runAt}, {"created_at", &r.createdAt}, {"payload", &r.payload},
		{"lane", &r.lane}, {"attempts", &r.attempts}, {"crash_record", &r.crashRecord}, {"details", &r.details},
	})
}

func (r *claimRow) isOf(s *planner.Stream) bool {
	return string(r.task) == s.Task && r.priority.Int64 == s.Priority && string(r.group) == s.Group
}

var crashRecords = map[string]engine.CrashRecord{
	"crashed": engine.Crashed, "suspect": engine.Suspect, "last_chance": engine.LastChance, "guilty": engine.LastChance,
}

// addTo adds the row's job to a yield, or what it says of a limit.
func (r *claimRow) addTo(y *engine.Yield, stream *planner.Stream) error {
	if !r.id.Valid {
		return json.Unmarshal(r.details, &y.Limit)
	}
	if len(r.spare) == 0 {
		r.spare = make([]engine.Job, min(1+len(y.Jobs), 128))
	}
	job := &r.spare[0]
	r.spare, y.Jobs, job.Stream = r.spare[1:], append(y.Jobs, job), stream
	job.Lease, job.ID, job.Attempt = r.lease.Int64, r.id.Int64, int(r.attempts.Int64)+1
	job.Address = int64(r.address.BlockNumber)<<16 | int64(r.address.OffsetNumber)
	job.DueAt, job.RunAt, job.CreatedAt = r.dueAt.Time, r.runAt.Time, r.createdAt.Time
	job.Payload, job.Lane, job.Details = r.payload, string(r.lane), r.details
	if r.crashRecord != nil {
		job.Crashes = crashRecords[string(r.crashRecord)]
	}
	return nil
}
