package store

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork/internal/engine"
)

// ClientVersion is the version of schema.sql, which this code needs.
const ClientVersion = 1

// Version describes an installed schema. The zero value is none.
type Version struct {
	Version int
	// OldestClient is the lowest ClientVersion that can still use the schema.
	OldestClient int
}

// Check returns [ErrSchema], with the cure, unless a client of the given version can use the schema.
func (v Version) Check(schema Schema, client int) error {
	switch {
	case v.Version < client:
		return fmt.Errorf("%w: schema %q is at version %d and this program needs %d: run Migrate, or \"pgwork migrate\"",
			ErrSchema, string(schema), v.Version, client)
	case v.OldestClient > client:
		return fmt.Errorf("%w: schema %q is at version %d, which is too new for this program (version %d): upgrade pgwork",
			ErrSchema, string(schema), v.Version, client)
	}
	return nil
}

// Version reads the installed version. It locks none of the queue's tables.
func (s Schema) Version(ctx context.Context, db DB) (v Version, err error) {
	var installed bool
	err = db.QueryRow(ctx, `select exists (
		select from pg_catalog.pg_proc p join pg_catalog.pg_namespace n on n.oid = p.pronamespace
		where n.nspname = $1 and p.proname = 'schema_version')`, string(s)).Scan(&installed)
	if installed {
		err = db.QueryRow(ctx, s.SQL(`select version, oldest_client from pgwork.schema_version()`)).Scan(&v.Version, &v.OldestClient)
	}
	return v, err
}

// Release is a version of the schema, and the way to it from every earlier one.
type Release struct {
	// Schema is the text of schema.sql.
	Schema string
	// Steps holds the table changes that lead to version 2, 3 and so on, as PL/pgSQL statements.
	Steps []string
}

func (r Release) version() int { return len(r.Steps) + 1 }

// Script returns SQL that brings a schema to this release from any earlier state.
func (r Release) Script(schema Schema) string {
	var steps strings.Builder
	for i, step := range r.Steps {
		fmt.Fprintf(&steps, "if (schema_version()).version < %d then\n%s\nend if;\n", i+2, step)
	}
	literal := "E'" + strings.NewReplacer(`\`, `\\`, `'`, `''`).Replace(string(schema)) + "'"
	return strings.NewReplacer(
		`'pgwork.schema', 'pgwork'`, `'pgwork.schema', `+literal,
		"-- Upgrade steps go here.\n", steps.String()+"\n",
	).Replace(r.Schema)
}

// Migrate applies the release unless that has been done. It holds up the queue's users for a
// fraction of a second at a time, and tries until it gets its locks or ctx ends.
func (r Release) Migrate(ctx context.Context, pool *pgxpool.Pool, schema Schema) error {
	v, err := schema.Version(ctx, pool)
	for err == nil && v.Version < r.version() {
		err = pgx.BeginTxFunc(ctx, pool, pgx.TxOptions{IsoLevel: pgx.ReadCommitted}, func(tx pgx.Tx) error {
			if _, err := tx.Exec(ctx, `select pg_catalog.pg_advisory_xact_lock(
				pg_catalog.hashtext($1), pg_catalog.hashtext('migrate'))`, string(schema)); err != nil {
				return err
			}
			if found, err := schema.Version(ctx, tx); err != nil || found.Version >= r.version() {
				return err
			}
			_, err := tx.Conn().PgConn().Exec(ctx, "set local lock_timeout = '250ms';\n"+r.Script(schema)).ReadAll()
			return err
		})
		if HasCode(err, codeLockTimeout, codeDeadlock) {
			if engine.Sleep(ctx, 500*time.Millisecond) {
				err = nil
				continue
			}
			return fmt.Errorf("pgwork: a long transaction kept the migration from its locks: %w: %w", ctx.Err(), err)
		}
		if err == nil {
			v, err = schema.Version(ctx, pool)
		}
	}
	if err != nil {
		return fmt.Errorf("pgwork: migrating schema %q: %w", string(schema), err)
	}
	return v.Check(schema, r.version())
}
