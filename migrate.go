package pgwork

import (
	"context"
	"embed"

	"github.com/pgwork/pgwork/internal/schema"
)

//go:embed schema.sql sql migrations
var schemaFiles embed.FS

func init() {
	var err error
	if schema.Current, err = schema.Load(schemaFiles); err != nil {
		panic(err)
	}
}

// Migrate creates the queue's schema or brings it up to date. It is safe to call from many
// processes at once and under load, and locks no table when there is nothing to do. It also mends
// a schema that was renamed, or restored without its privileges, by pointing the queue's functions at
// the new name and taking them from PUBLIC.
func (q *Queue) Migrate(ctx context.Context) error {
	return schema.Current.Migrate(ctx, q.pool, q.client.Schema)
}

// MigrationSQL returns the script that [Queue.Migrate] runs, for psql or a migration tool. An empty
// schema means "pgwork". The script is one statement, and can be run again.
func MigrationSQL(schemaName string) (string, error) {
	name, err := schemaNamed(schemaName)
	if err != nil {
		return "", err
	}
	return schema.Current.Script(name), nil
}
