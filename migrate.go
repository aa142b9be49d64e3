package pgwork

import (
	"context"
	_ "embed"

	"github.com/pgwork/pgwork/internal/store"
)

//go:embed schema.sql
var schemaSQL string

func release() store.Release { return store.Release{Schema: schemaSQL} }

// Migrate creates the queue's schema or brings it up to date. It is safe to call from many
// processes at once and under load, and locks no table when there is nothing to do.
func (q *Queue) Migrate(ctx context.Context) error {
	return release().Migrate(ctx, q.pool, q.client.Schema)
}

// MigrationSQL returns the script that [Queue.Migrate] runs, for psql or a migration tool. An empty
// schema means "pgwork". The script can be run again, and is best run in one transaction.
func MigrationSQL(schema string) (string, error) {
	name, err := schemaNamed(schema)
	if err != nil {
		return "", err
	}
	return release().Script(name), nil
}
