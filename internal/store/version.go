package store

import (
	"context"
	"fmt"
	"strings"

	"github.com/jackc/pgx/v5"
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

// Damage is what a restore without privileges, or a rename, has done to a schema's entry points.
type Damage struct {
	// Exposed says that every role may call them, and Renamed that they look in another schema.
	Exposed, Renamed bool
	// Mendable says that the current role owns them.
	Mendable bool
}

// None reports whether all is well.
func (d Damage) None() bool { return !d.Exposed && !d.Renamed }

func (d Damage) String() string {
	var causes []string
	if d.Renamed {
		causes = append(causes, "it was renamed, and its functions still use the old name")
	}
	if d.Exposed {
		causes = append(causes, "every role may call functions that run as their owner")
	}
	return strings.Join(causes, ", and ")
}

// Damage reads only the catalog, and so needs no privilege. It finds the entry points as sql/rename.sql does.
func (s Schema) Damage(ctx context.Context, db DB) (d Damage, err error) {
	err = db.QueryRow(ctx, `
		select coalesce(bool_or(p.prosecdef and pg_catalog.has_function_privilege('public', p.oid, 'execute')), false),
		       coalesce(bool_or(setting not in ('search_path=' || n.nspname || ', pg_temp', 'search_path=' || $2 || ', pg_temp')), false),
		       coalesce(bool_and(pg_catalog.pg_has_role(p.proowner, 'usage')), false)
		from pg_catalog.pg_namespace n, pg_catalog.pg_proc e, pg_catalog.unnest(e.proconfig) setting, pg_catalog.pg_proc p
		where n.nspname = $1 and e.pronamespace = n.oid and e.proname = 'enqueue' and pg_catalog.starts_with(setting, 'search_path=')
		  and p.pronamespace = n.oid and setting = any (p.proconfig)`,
		string(s), pgx.Identifier{string(s)}.Sanitize()).Scan(&d.Exposed, &d.Renamed, &d.Mendable)
	return d, err
}
