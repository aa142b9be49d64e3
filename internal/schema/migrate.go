package schema

import (
	"context"
	"fmt"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/pgwork/pgwork/internal/store"
)

// Migrate runs the script unless the schema is up to date. It tries until it gets its locks or ctx ends.
func (r Release) Migrate(ctx context.Context, pool *pgxpool.Pool, schema store.Schema) error {
	v, err := schema.Version(ctx, pool)
	for err == nil && v.Version < r.Version {
		if err = r.run(ctx, pool, schema); err == nil || store.Locked(err) {
			v, err = schema.Version(ctx, pool)
		}
	}
	if err != nil {
		return fmt.Errorf("pgwork: migrating schema %q: %w", string(schema), err)
	}
	return v.Check(schema, r.Version)
}

func (r Release) run(ctx context.Context, pool *pgxpool.Pool, schema store.Schema) error {
	begin := pgx.TxOptions{BeginQuery: "begin isolation level read committed; set local statement_timeout = 0; set local lock_timeout = 0"}
	return pgx.BeginTxFunc(ctx, pool, begin, func(tx pgx.Tx) error {
		// The script takes this lock too. Having it here spares all but the first caller the run.
		if _, err := tx.Exec(ctx, `select pg_catalog.pg_advisory_xact_lock(
			pg_catalog.hashtext($1), pg_catalog.hashtext('migrate'))`, string(schema)); err != nil {
			return err
		}
		if found, err := schema.Version(ctx, tx); err != nil || found.Version >= r.Version {
			return err
		}
		_, err := tx.Conn().PgConn().Exec(ctx, r.Script(schema)).ReadAll()
		return err
	})
}
