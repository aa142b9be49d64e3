package store

import (
	"context"
	"fmt"
)

// Version describes an installed schema. The zero value is none.
type Version struct {
	Version int
	// OldestClient is the version of the oldest release that can still use the schema.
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
