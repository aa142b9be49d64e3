package pgwork

import (
	"context"
	"database/sql"
	"reflect"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"
)

// DB is where a change is made: a [pgx.Tx], a *[pgx.Conn], a *pgxpool.Pool, or what [FromSQL] returns.
type DB interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

func checkDB(db DB) error {
	if isNil(db) {
		return invalid("db is nil: pass a transaction, a connection or a pool")
	}
	return nil
}

func isNil(db any) bool {
	v := reflect.ValueOf(db)
	return !v.IsValid() || v.Kind() == reflect.Pointer && v.IsNil()
}

// FromSQL adapts a *[sql.Tx], *[sql.Conn] or *[sql.DB] of any PostgreSQL driver.
func FromSQL(db interface {
	QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
},
) DB {
	if isNil(db) {
		return nil
	}
	return sqlDB{db}
}

// sqlDB passes arrays as text, since database/sql has none.
type sqlDB struct {
	db interface {
		QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row
	}
}

func (s sqlDB) QueryRow(ctx context.Context, query string, args ...any) pgx.Row {
	row := sqlRow{types: pgtype.NewMap()}
	args = slices.Clone(args)
	for i, arg := range args {
		texts, isArray := arg.([]string)
		if !isArray {
			continue
		}
		var literal []byte
		if literal, row.err = row.types.Encode(pgtype.TextArrayOID, pgtype.TextFormatCode, texts, nil); row.err != nil {
			return row
		}
		if args[i] = string(literal); texts == nil {
			args[i] = nil
		}
	}
	row.row = s.db.QueryRowContext(ctx, query, args...)
	return row
}

type sqlRow struct {
	types *pgtype.Map
	row   *sql.Row
	err   error
}

func (r sqlRow) Scan(dest ...any) error {
	if r.err != nil {
		return r.err
	}
	dest = slices.Clone(dest)
	for i, d := range dest {
		switch d.(type) {
		case *[]int64, *[]bool:
			dest[i] = r.types.SQLScanner(d)
		}
	}
	return r.row.Scan(dest...)
}
