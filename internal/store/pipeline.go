package store

import (
	"context"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork/internal/engine"
)

// minPatience is the shortest silence after which a call is given up.
const minPatience = 10 * time.Second

// arg is an argument of one of the schema's functions, which the server matches by name.
type arg struct {
	name  string
	value any
}

// expression is an argument's value that goes into the statement as SQL.
type expression string

// selectFrom returns a statement that selects columns from a call of a function, and its parameters.
// An argument's name may end in a cast, such as "::text::json".
func selectFrom(columns, function string, args []arg) (statement string, values []any) {
	var b strings.Builder
	b.WriteString("select " + columns + " from pgwork." + function + "(")
	values = make([]any, 0, len(args))
	for i, a := range args {
		if i > 0 {
			b.WriteString(", ")
		}
		name, _, _ := strings.Cut(a.name, ":")
		if sql, ok := a.value.(expression); ok {
			b.WriteString(name + " => " + string(sql))
			continue
		}
		values = append(values, a.value)
		b.WriteString(name + " => $" + strconv.Itoa(len(values)) + a.name[len(name):])
	}
	return b.String() + ")", values
}

// pipeline is a READ COMMITTED transaction that is sent whole, so that the server finishes it even
// if the worker freezes. The exception is a large reply, for which see end_frozen_calls.
type pipeline struct {
	w     *Worker
	batch pgx.Batch
}

func (w *Worker) begin() *pipeline {
	p := &pipeline{w: w}
	p.batch.Queue("begin isolation level read committed")
	p.queue(`select true from pgwork.begin_call($1, $2)`, w.id, min(max(w.Lease, minPatience), 24*time.Hour).Milliseconds())
	return p
}

func (p *pipeline) queue(statement string, values ...any) *pgx.QueuedQuery {
	return p.batch.Queue(p.w.schema.SQL(statement), values...)
}

func (p *pipeline) call(columns, function string, args []arg) *pgx.QueuedQuery {
	statement, values := selectFrom(columns, function, args)
	return p.queue(statement, values...)
}

func into(dest ...any) func(pgx.Row) error {
	return func(row pgx.Row) error { return row.Scan(dest...) }
}

// send runs the transaction on a connection. It can be called again.
func (p *pipeline) send(ctx context.Context, conn *pgx.Conn) error {
	var batch pgx.Batch // a batch remembers its connection's prepared statements
	for _, q := range p.batch.QueuedQueries {
		batch.Queue(q.SQL, q.Arguments...).Fn = q.Fn
	}
	batch.Queue("commit")
	return conn.SendBatch(ctx, &batch).Close()
}

func rollBack(ctx context.Context, conn *pgx.Conn) error {
	if conn.PgConn().TxStatus() == 'I' {
		return nil
	}
	return conn.PgConn().Exec(ctx, "rollback").Close()
}

// commit sends the transaction, and waits for as long as it makes progress. A connection that failed
// is dropped, as it may have turned read-only.
func (p *pipeline) commit(ctx context.Context) error {
	w, patience := p.w, max(p.w.Lease/3, minPatience)
	if err := w.pool.traffic.take(ctx, w.turns, patience); err != nil {
		return err
	}
	defer func() { w.turns <- struct{}{} }()
	err := w.pool.use(ctx, patience, func(ctx context.Context, conn *pgx.Conn) error {
		err := p.send(ctx, conn)
		if HasCode(err, codeLockTimeout) {
			_ = rollBack(ctx, conn) // if this fails too, the pool drops the connection
		}
		return err
	})
	switch {
	case NeedsRepair(err):
		return &engine.FatalError{Err: p.w.schema.Explain(err)}
	case Locked(err):
		return fmt.Errorf("%w: %w", engine.ErrLocked, err)
	case Refused(err):
		return fmt.Errorf("%w: %w", engine.ErrRefused, err)
	}
	return p.w.schema.Explain(err)
}

// result calls a function that returns one value, in a transaction of its own.
func result[V any](ctx context.Context, w *Worker, function string, args []arg) (v V, err error) {
	tx := w.begin()
	tx.call("*", function, args).QueryRow(into(&v))
	if err := tx.commit(ctx); err != nil {
		var zero V
		return zero, err
	}
	return v, nil
}

// columnsOf splits pairs of a column and its destination into a select list and the arguments of Scan.
func columnsOf(pairs []arg) (names string, fields []any) {
	return strings.Join(column(pairs, func(a arg) string { return a.name }), ", "), column(pairs, func(a arg) any { return a.value })
}
