package store

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork/internal/engine"
)

// SummaryColumns selects, from the jobs view as j, the small fields of a pgwork.JobInfo under their names.
const SummaryColumns = `j.id, j.task, j.state, j.attempt, j.max_attempts, j.priority, j.run_at, j.created_at,
	pgwork.from_any_client(j.meta::text)::json as meta, coalesce(pgwork.from_any_client(j.last_error), '') as last_error,
	coalesce(j.lane, '') as lane, coalesce(j.group_name, '') as "group",
	coalesce(j.key, '') as key, coalesce(j.tick, '0001-01-01Z') as tick, coalesce(j.finished_at, '0001-01-01Z') as finished_at,
	coalesce(j.parents, 0) as parents, coalesce(j.parents_dead, 0) as parents_dead, coalesce(j.parents_canceled, 0) as parents_canceled`

// InfoColumns selects all of the fields.
const InfoColumns = SummaryColumns + `, pgwork.from_any_client(j.payload::text) as raw_payload,
	pgwork.from_any_client(j.result::text) as result, pgwork.from_any_client(j.errors::text)::json as errors`

// ISODates lets pgx read times that travel as text, until the end of the transaction.
const ISODates = `select pg_catalog.set_config('datestyle', 'ISO', true)`

// fromMicroseconds makes an interval of a number, since database/sql can't send one.
const fromMicroseconds = "::bigint * interval '1 microsecond'"

// Client makes the calls that run on an application's own connection or transaction.
type Client struct {
	Schema
	enqueue, enqueueOne string
}

// NewClient returns a client for a schema.
func NewClient(schema Schema) *Client {
	return &Client{schema, schema.SQL(`select ids, existing from pgwork.enqueue($1, $2, $3)`), schema.SQL(`select pgwork.enqueue_one($1, $2)`)}
}

// jobColumns returns the arguments of enqueue. Options are nil if no job has any.
func jobColumns(jobs []engine.NewJob) (tasks, payloads, options []string) {
	tasks, payloads = make([]string, len(jobs)), make([]string, len(jobs))
	plain := true
	for i, j := range jobs {
		tasks[i], payloads[i] = j.Task, j.Payload
		plain = plain && j.Options == ""
	}
	if !plain {
		options = column(jobs, func(j engine.NewJob) string { return cmp.Or(j.Options, "{}") })
	}
	return tasks, payloads, options
}

// Enqueue returns the jobs' ids, and which of them were already there: nil if none has a key.
func (c *Client) Enqueue(ctx context.Context, db DB, jobs []engine.NewJob) (ids []int64, existing []bool, err error) {
	if len(jobs) == 1 && jobs[0].Options == "" {
		ids = make([]int64, 1)
		return ids, nil, c.Explain(db.QueryRow(ctx, c.enqueueOne, jobs[0].Task, jobs[0].Payload).Scan(&ids[0]))
	}
	tasks, payloads, options := jobColumns(jobs)
	err = db.QueryRow(ctx, c.enqueue, tasks, payloads, options).Scan(&ids, &existing)
	return ids, existing, c.Explain(err)
}

func scalar[V any](ctx context.Context, c *Client, db DB, statement string, args ...any) (v V, err error) {
	err = db.QueryRow(ctx, c.SQL(statement), args...).Scan(&v)
	return v, c.Explain(err)
}

func call[V any](ctx context.Context, c *Client, db DB, column, function string, args []arg) (V, error) {
	statement, values := selectFrom(column, function, args)
	return scalar[V](ctx, c, db, statement, values...)
}

// Cancel returns whether the job was canceled, or nil if there is none.
func (c *Client) Cancel(ctx context.Context, db DB, id int64) (*bool, error) {
	return scalar[*bool](ctx, c, db, `select pgwork.cancel_job($1)`, id)
}

// CancelKey returns how many jobs it canceled.
func (c *Client) CancelKey(ctx context.Context, db DB, task, key string) (int, error) {
	return scalar[int](ctx, c, db, `select pgwork.cancel_key($1, $2)`, task, key)
}

// ErrNoTransaction says that a [DB] commits each statement by itself.
var ErrNoTransaction = errors.New("pgwork: not in a transaction")

// Complete marks a claimed job succeeded and enqueues what follows from it, or returns false if the
// job no longer has this lease. Outside a transaction it does nothing, and returns [ErrNoTransaction].
func (c *Client) Complete(ctx context.Context, db DB, job *engine.Job, r engine.Report, idle time.Duration) (bool, error) {
	// A single statement can't tell whether it is in a transaction block. Two can: they share an id.
	const transactionID = `pg_catalog.pg_current_xact_id()::text`
	var earlierID *string
	if !reportsTransaction(db) {
		var err error
		if earlierID, err = scalar[*string](ctx, c, db, `select `+transactionID); err != nil {
			return false, err
		}
	}
	tasks, payloads, options := jobColumns(r.Then)
	row := address(job) // it goes as text, which every driver can send
	statement, values := selectFrom("*", "complete_job", []arg{
		{"job_id", job.ID}, {"lease_id", job.Lease}, {"address::text::tid", fmt.Sprintf("(%d,%d)", row.BlockNumber, row.OffsetNumber)},
		{"job_result::text::json", nullIfZero(r.Result)},
		{"idle_ms", min(idle, 24*time.Hour).Milliseconds()}, {"then_tasks", tasks}, {"then_payloads", payloads}, {"then_options", options},
	})
	if earlierID != nil {
		values = append(values, *earlierID)
		statement = fmt.Sprintf(`select case when %s = $%d then (%s) end`, transactionID, len(values), statement)
	}
	ours, err := scalar[*bool](ctx, c, db, statement, values...)
	if err != nil || ours == nil {
		return false, cmp.Or(err, ErrNoTransaction)
	}
	return *ours, nil
}

// reportsTransaction reports whether db shows its connection, and the server's last message on that
// said that a transaction is open.
func reportsTransaction(db DB) bool {
	conn, _ := db.(*pgx.Conn)
	if owner, ok := db.(interface{ Conn() *pgx.Conn }); ok {
		conn = owner.Conn()
	}
	return conn != nil && conn.PgConn().TxStatus() == 'T'
}

// Unfinished returns those of the jobs that exist and have yet to finish.
func (c *Client) Unfinished(ctx context.Context, db DB, ids []int64) ([]int64, error) {
	return scalar[[]int64](ctx, c, db, `select pgwork.unfinished($1)`, ids)
}

// SetLimit sets the rule for a "task" or a "group". With neither number it removes the rule.
func (c *Client) SetLimit(ctx context.Context, db DB, scope, name string, concurrency, rate int, per time.Duration) error {
	_, err := call[bool](ctx, c, db, "true", "set_limit", []arg{
		{"of_scope", scope}, {"of_name", name}, {"concurrency", nullIfZero(concurrency)}, {"rate", nullIfZero(rate)},
		{"per" + fromMicroseconds, nullIfZero(per.Microseconds())},
	})
	return err
}
