package test

import (
	"context"
	"database/sql"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// hiddenSQL and hiddenPgx leave only the one method of what they wrap, as an ORM's wrapper may.
type (
	hiddenSQL struct{ rowQuerier }
	hiddenPgx struct{ pgwork.DB }

	rowQuerier interface {
		QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
	}
)

// txThatBegins is a transaction with a pool's methods.
type txThatBegins struct{ *sql.Tx }

func (t txThatBegins) BeginTx(context.Context, *sql.TxOptions) (*sql.Tx, error) { return t.Tx, nil }

func TestCompleteAsksTheServerWhetherThereIsATransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, keptTask)
	f.start(pgwork.WorkOptions{}, handler)
	db := f.sqlDB()
	sqlConn, err := db.Conn(f.ctx)
	require.NoError(t, err)
	defer sqlConn.Close()

	id := f.add(keptTask.With(0))
	run := receive(t, runs)
	run.Then(auditTask.With(0))
	ended := f.begin()
	_, err = ended.Exec(f.ctx, "commit")
	require.NoError(t, err)
	for name, db := range map[string]pgwork.DB{
		"database/sql's pool": pgwork.FromSQL(hiddenSQL{db}), "its connection": pgwork.FromSQL(hiddenSQL{sqlConn}),
		"pgx's pool": hiddenPgx{f.pool}, "a transaction that was ended behind pgx's back": ended,
	} {
		assert.ErrorIs(t, run.Complete(f.ctx, db), pgwork.ErrInvalid, name)
	}
	require.Equal(t, pgwork.StateRunning, f.job(id).State)
	require.Equal(t, 1, queryOne[int](f, `select count(*) from pgwork.jobs`), "nothing follows from it")

	// These are transactions, whatever their types suggest.
	for _, wrap := range []func(*sql.Tx) rowQuerier{
		func(tx *sql.Tx) rowQuerier { return hiddenSQL{tx} }, func(tx *sql.Tx) rowQuerier { return txThatBegins{tx} },
	} {
		tx, err := db.BeginTx(f.ctx, nil)
		require.NoError(t, err)
		assert.NoError(t, run.Complete(f.ctx, pgwork.FromSQL(wrap(tx))))
		require.NoError(t, tx.Rollback())
	}
	require.Equal(t, pgwork.StateRunning, f.job(id).State)
	_, err = sqlConn.ExecContext(f.ctx, "begin; savepoint inside")
	require.NoError(t, err)
	require.NoError(t, run.Complete(f.ctx, pgwork.FromSQL(sqlConn)))
	_, err = sqlConn.ExecContext(f.ctx, "commit")
	require.NoError(t, err)
	assert.Equal(t, pgwork.StateSucceeded, f.job(id).State)
	run.finish(nil)
}

// countingTx counts the statements that it is given.
type countingTx struct {
	pgx.Tx
	statements int
}

func (c *countingTx) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	c.statements++
	return c.Tx.QueryRow(ctx, query, args...)
}

func TestCompleteIsOneStatementInATransactionOfPgx(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, plainTask)
	f.start(pgwork.WorkOptions{}, handler)
	f.add(plainTask.With(0))
	run, tx := receive(t, runs), &countingTx{Tx: f.begin()}
	require.NoError(t, run.Complete(f.ctx, tx))
	require.NoError(t, tx.Commit(f.ctx))
	assert.Equal(t, 1, tx.statements)
	run.finish(nil)
}
