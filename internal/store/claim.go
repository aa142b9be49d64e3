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

// pickArgs returns the arguments that peek and claim_jobs share, and then the others.
func pickArgs(picks []planner.Pick, quotas string, others ...arg) []arg {
	return append([]arg{
		{"tasks", column(picks, func(p planner.Pick) string { return p.Task })},
		{"priorities", column(picks, func(p planner.Pick) int64 { return p.Priority })},
		{"groups", column(picks, func(p planner.Pick) string { return p.Group })},
		{quotas, column(picks, func(p planner.Pick) int { return p.Quota })},
	}, others...)
}

// startsOf returns the arguments that say where to read each pick from.
func startsOf(picks []planner.Pick) []arg {
	return []arg{
		{"from_due_ats", column(picks, func(p planner.Pick) time.Time { return p.From.DueAt })},
		{"from_ids", column(picks, func(p planner.Pick) int64 { return p.From.ID })},
	}
}

// Peek implements [engine.Store].
func (w *Worker) Peek(ctx context.Context, picks []planner.Pick, total int) ([][]planner.Position, error) {
	var (
		numbers []int32
		dueAts  []time.Time
		ids     []int64
	)
	tx := w.begin()
	tx.call("picks, due_ats, ids", "peek", pickArgs(picks, "depths", append(startsOf(picks), arg{"total", total})...)).
		QueryRow(into(&numbers, &dueAts, &ids))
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
	tx := w.begin()
	yields := tx.claim(c, startsOf(c.Picks), "")
	return yields, tx.commit(ctx)
}

// claimIfGuessed follows a call of look_for_work, which says whether to claim, and from where.
func (p *pipeline) claimIfGuessed(c planner.Claim) []engine.Yield {
	const at, id = `nullif(pg_catalog.current_setting('pgwork_guess.due_at', true), '')`,
		`nullif(pg_catalog.current_setting('pgwork_guess.id', true), '')`
	return p.claim(c, []arg{
		{"from_due_ats", expression(`array[` + at + `::timestamptz]`)}, {"from_ids", expression(`array[` + id + `::bigint]`)},
	}, ` where `+id+` is not null`)
}

// claim ends the transaction with a claim, which fills in the yields when it is sent.
func (p *pipeline) claim(c planner.Claim, starts []arg, condition string) []engine.Yield {
	w, yields := p.w, make([]engine.Yield, len(c.Picks))
	numbers := make(map[planner.Stream]int, len(c.Picks))
	for i, pick := range c.Picks {
		numbers[pick.Stream] = i
	}
	var row claimRow
	names, fields := row.columns(w.encoding)
	statement, values := selectFrom(names, "claim_jobs", pickArgs(c.Picks, "quotas", append(starts,
		arg{"turn_ats", column(c.Picks, func(p planner.Pick) time.Time { return p.TurnAt })},
		arg{"worker_id", w.id}, arg{"lease_for", w.Lease}, arg{"total", c.Total}, arg{"room", c.Room},
		arg{"max_bytes", c.MaxBytes}, arg{"job_order", c.Order}, arg{"rivals", c.Rivals},
	)...))
	p.queue(statement+condition, values...).Query(func(rows pgx.Rows) error {
		i := 0
		_, err := pgx.ForEachRow(rows, fields, func() error {
			if !row.id.Valid {
				return readLimits(row.details, yields)
			}
			if !row.isOf(&c.Picks[i].Stream) {
				i = numbers[planner.Stream{Task: string(row.task), Priority: row.priority.Int64, Group: string(row.group)}]
			}
			row.addTo(&yields[i], &c.Picks[i].Stream)
			return nil
		})
		for _, y := range yields {
			slices.SortFunc(y.Jobs, func(a, b *engine.Job) int { return a.Compare(b.Position) })
		}
		return err
	})
	p.renewIfLate()
	return yields
}

func readLimits(text []byte, yields []engine.Yield) error {
	var limits []*planner.Limit
	err := json.Unmarshal(text, &limits)
	for i, limit := range limits {
		yields[i].Limit = limit
	}
	return err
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

func (r *claimRow) columns(e encoding) (names string, fields []any) {
	return columnsOf([]arg{
		{"task", &r.task}, {"priority", &r.priority}, {"group_name", &r.group}, {"lease", &r.lease}, {"id", &r.id},
		{"address", &r.address}, {"due_at", &r.dueAt}, {"run_at", &r.runAt}, {"created_at", &r.createdAt}, {e.column("payload"), &r.payload},
		{e.column("lane"), &r.lane}, {"attempts", &r.attempts}, {"crash_record", &r.crashRecord}, {e.column("details"), &r.details},
	})
}

func (r *claimRow) isOf(s *planner.Stream) bool {
	return string(r.task) == s.Task && r.priority.Int64 == s.Priority && string(r.group) == s.Group
}

var crashRecords = map[string]engine.CrashRecord{
	"crashed": engine.Crashed, "suspect": engine.Suspect, "likely_suspect": engine.LikelySuspect,
	"prime_suspect": engine.PrimeSuspect, "last_chance": engine.LastChance, "guilty": engine.LastChance,
}

func (r *claimRow) addTo(y *engine.Yield, stream *planner.Stream) {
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
}
