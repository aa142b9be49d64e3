package admin_test

import (
	"context"
	"encoding/binary"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgproto3"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// vacuumIsHeldBack deletes a row, and reports whether vacuum leaves it. A busy queue always has a
// statement under way, for which a snapshot that is taken after the deletion stands.
func (f fixture) vacuumIsHeldBack() bool {
	f.t.Helper()
	f.exec("insert into probe default values")
	f.exec("delete from probe")
	statement := must(f.q.Pool().BeginTx(f.ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead}))(f.t)
	defer statement.Rollback(f.ctx)
	must(statement.Exec(f.ctx, "select"))(f.t)

	var report string
	config := must(pgx.ParseConfig(f.url))(f.t)
	config.OnNotice = func(_ *pgconn.PgConn, n *pgconn.Notice) { report += n.Message + n.Detail }
	conn := must(pgx.ConnectConfig(f.ctx, config))(f.t)
	defer conn.Close(f.ctx)
	must(conn.Exec(f.ctx, "vacuum verbose probe"))(f.t)
	return !strings.Contains(report, " 0 are dead but not yet removable") && !strings.Contains(report, "pages0 dead row versions cannot")
}

// leaveSlotWithXmin does what a standby with hot_standby_feedback does before it is lost.
func (f fixture) leaveSlotWithXmin(slot string) {
	f.t.Helper()
	var (
		position string
		xmin     int64
	)
	require.NoError(f.t, f.q.Pool().QueryRow(f.ctx, "select pg_current_wal_flush_lsn()::text, txid_current()").Scan(&position, &xmin))
	standby := must(pgconn.Connect(f.ctx, withParam(f.t, f.url, "replication", "true")))(f.t)
	defer standby.Close(f.ctx)
	standby.Frontend().Send(&pgproto3.Query{String: "START_REPLICATION SLOT " + slot + " PHYSICAL " + position})
	require.NoError(f.t, standby.Frontend().Flush())
	require.IsType(f.t, &pgproto3.CopyBothResponse{}, must(standby.ReceiveMessage(f.ctx))(f.t))
	feedback := make([]byte, 25) // 'h', a time, and then xmin, catalog_xmin and their epochs
	feedback[0] = 'h'
	binary.BigEndian.PutUint32(feedback[9:], uint32(xmin))
	standby.Frontend().Send(&pgproto3.CopyData{Data: feedback})
	require.NoError(f.t, standby.Frontend().Flush())
	f.awaitSlot(slot, "xmin is not null")
}

func (f fixture) awaitSlot(slot, condition string) {
	f.t.Helper()
	f.eventually(condition, func() (holds bool) {
		require.NoError(f.t, f.q.Pool().QueryRow(f.ctx, "select "+condition+" from pg_replication_slots where slot_name = $1", slot).Scan(&holds))
		return holds
	})
}

func TestDoctorAgreesWithVacuum(t *testing.T) {
	t.Parallel()
	f := migrated(t, pgtest.Cluster(t, "max_prepared_transactions=1", "wal_level=logical", "autovacuum_naptime=1h").URL)
	f.exec("create table probe (n integer)")
	f.exec("create database other")
	other := must(pgx.Connect(f.ctx, withParam(t, f.url, "dbname", "other")))(t)
	defer other.Close(context.Background())
	strict := &admin.DoctorOptions{SnapshotAge: time.Microsecond}
	harmless := func(what string) {
		t.Helper()
		assert.False(t, f.vacuumIsHeldBack(), what)
		assert.Empty(t, f.problems(strict)["snapshots"], what)
	}
	harmful := func(cause, cure string) (sql string) {
		t.Helper()
		assert.True(t, f.vacuumIsHeldBack(), cause)
		return f.finds(strict, "snapshots", cause, cure)
	}

	f.exec("select pg_create_physical_replication_slot('idle', true)")
	f.exec("select pg_create_logical_replication_slot('logical', 'pgoutput')")
	harmless("slots with no xmin")
	must(other.Exec(f.ctx, "begin isolation level repeatable read; select 1"))(t)
	harmless("a reader in another database")
	must(other.Exec(f.ctx, "create table written ()"))(t)
	harmful("has had writes open in database other", "pg_terminate_backend")
	must(other.Exec(f.ctx, "prepare transaction 'x'"))(t)
	must(other.Exec(f.ctx, harmful("prepared transaction", "in database other")))(t)
	harmless("once it has ended")

	f.leaveSlotWithXmin("idle")
	f.awaitSlot("idle", "not active")
	f.exec(harmful("slot idle is not in use", "pg_drop_replication_slot"))
	harmless("once the slot is gone")
}
