package schema

import (
	"context"
	"errors"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork/internal/store"
)

// Migrate runs the script unless the schema is up to date, and otherwise mends any damage. It tries
// until it gets its locks or ctx ends.
func (r Release) Migrate(ctx context.Context, pool *pgxpool.Pool, schema store.Schema) error {
	v, err := schema.Version(ctx, pool)
	for err == nil && v.Version < r.Version {
		if err = r.upgrade(ctx, pool, schema); err == nil || store.Locked(err) {
			v, err = schema.Version(ctx, pool)
		}
	}
	if err != nil {
		return fmt.Errorf("pgwork: migrating schema %q: %w", string(schema), err)
	}
	if err := v.Check(schema, r.Version); err != nil {
		return err
	}
	damage, err := schema.Damage(ctx, pool)
	if err != nil {
		return fmt.Errorf("pgwork: checking schema %q: %w", string(schema), err)
	} else if damage.None() {
		return nil
	}
	if err := r.repair(ctx, pool, schema); err != nil {
		return fmt.Errorf("pgwork: mending schema %q, as %s: %w", string(schema), damage, err)
	}
	return nil
}

func (r Release) upgrade(ctx context.Context, pool *pgxpool.Pool, schema store.Schema) error {
	return alone(ctx, pool, schema, func(tx pgx.Tx) error {
		if found, err := schema.Version(ctx, tx); err != nil || found.Version >= r.Version {
			return err
		}
		_, err := tx.Conn().PgConn().Exec(ctx, r.Script(schema)).ReadAll()
		return err
	})
}

func (r Release) repair(ctx context.Context, pool *pgxpool.Pool, schema store.Schema) error {
	return alone(ctx, pool, schema, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `select pg_catalog.set_config('search_path', pg_catalog.quote_ident($1) || ', pg_temp', true)`,
			string(schema)); err != nil {
			return err
		}
		// For a role that doesn't own the functions, REVOKE may only warn, and the schema may be out of sight.
		if damage, err := schema.Damage(ctx, tx); err != nil || damage.None() {
			return err
		} else if !damage.Mendable {
			return errors.New("run Migrate as the role that owns its functions")
		}
		_, err := tx.Conn().PgConn().Exec(ctx, r.repairs).ReadAll()
		return err
	})
}

// alone runs fn in a transaction that holds the script's own lock, so that of many callers only the
// first finds anything to do.
func alone(ctx context.Context, pool *pgxpool.Pool, schema store.Schema, fn func(pgx.Tx) error) error {
	begin := pgx.TxOptions{BeginQuery: "begin isolation level read committed; set local statement_timeout = 0; set local lock_timeout = 0"}
	return pgx.BeginTxFunc(ctx, pool, begin, func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `select pg_catalog.pg_advisory_xact_lock(
			pg_catalog.hashtext($1), pg_catalog.hashtext('migrate'))`, string(schema)); err != nil {
			return err
		}
		return fn(tx)
	})
}
