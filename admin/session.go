package admin

import (
	"context"
	"embed"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork/internal/store"
)

//go:embed sql
var statements embed.FS

// statement returns the text of a file in sql/, with claimed.sql in place of {{claimed}}.
func statement(name string) string {
	text, err := statements.ReadFile("sql/" + name + ".sql")
	if err != nil {
		panic(err)
	}
	if before, after, found := strings.Cut(string(text), "{{claimed}}"); found {
		return before + statement("claimed") + after
	}
	return string(text)
}

// A queue's statistics are always wrong, so the planner is left with the indexes and little else.
const pinPlans = `set local plan_cache_mode = force_custom_plan; set local jit = off; set local enable_seqscan = off;
	set local enable_bitmapscan = off; set local max_parallel_workers_per_gather = 0`

// In some of pgx's modes values travel as text, which it reads only in these formats.
const pinFormats = `set local datestyle = iso; set local intervalstyle = postgres; set local extra_float_digits = 1`

// session is a transaction on the queue's schema.
type session struct {
	tx     pgx.Tx
	schema store.Schema
}

type args = pgx.NamedArgs

// read runs fn on one snapshot.
func read[V any](ctx context.Context, c *Client, fn func(session) (V, error)) (V, error) {
	return transact(ctx, c, "repeatable read read only", fn)
}

// write runs fn at the isolation level that the schema's functions are written for.
func write[V any](ctx context.Context, c *Client, fn func(session) (V, error)) (V, error) {
	return transact(ctx, c, "read committed", fn)
}

func transact[V any](ctx context.Context, c *Client, mode string, fn func(session) (V, error)) (V, error) {
	begin := fmt.Sprintf("begin isolation level %s; set local search_path = %s, pg_temp; %s; %s",
		mode, pgx.Identifier{string(c.schema)}.Sanitize(), pinPlans, pinFormats)
	var v, none V
	err := pgx.BeginTxFunc(ctx, c.q.Pool(), pgx.TxOptions{BeginQuery: begin}, func(tx pgx.Tx) (err error) {
		v, err = fn(session{tx, c.schema})
		return err
	})
	if err != nil {
		return none, c.schema.Explain(err)
	}
	return v, nil
}

// query leaves its error in the rows.
func (s session) query(ctx context.Context, sql string, a args) pgx.Rows {
	rows, _ := s.tx.Query(ctx, s.schema.SQL(sql), a)
	return rows
}

func scalar[V any](ctx context.Context, s session, sql string, a args) (V, error) {
	return pgx.CollectExactlyOneRow(s.query(ctx, sql, a), pgx.RowTo[V])
}

func column[V any](ctx context.Context, s session, sql string, a args) ([]V, error) {
	return pgx.CollectRows(s.query(ctx, sql, a), pgx.RowTo[V])
}

// records reads each row into the fields that are named like its columns.
func records[R any](ctx context.Context, s session, sql string, a args) ([]R, error) {
	return pgx.CollectRows(s.query(ctx, sql, a), pgx.RowToStructByName[R])
}

func record[R any](ctx context.Context, s session, sql string, a args) (R, error) {
	return pgx.CollectExactlyOneRow(s.query(ctx, sql, a), pgx.RowToStructByName[R])
}

// readRecords runs one file of sql/ in a transaction of its own.
func readRecords[R any](ctx context.Context, c *Client, name string, a args) ([]R, error) {
	return read(ctx, c, func(s session) ([]R, error) { return records[R](ctx, s, statement(name), a) })
}
