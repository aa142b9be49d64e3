package peers

import (
	"context"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/riverqueue/river"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/importer"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestImportFailsWhereRowSecurityHidesJobs(t *testing.T) {
	t.Parallel()
	d := newGraphileDatabase(t)
	d.exec(`select graphile_worker.add_job('waiting')`)
	startRiver(d, "")("waiting", river.InsertOpts{Queue: "unworked"})
	d.exec(`alter table river_job enable row level security`)

	// This role is built in. It may read every table, owns none, and is subject to row security.
	const role = "pg_read_all_data"
	reader, err := pgwork.New(pgtest.Pool(t, d.url, func(c *pgxpool.Config) {
		c.AfterConnect = func(ctx context.Context, conn *pgx.Conn) error {
			_, err := conn.Exec(ctx, "set role "+role)
			return err
		}
	}), nil)
	require.NoError(t, err)
	for _, source := range []importer.Source{importer.Graphile(""), importer.River("")} {
		_, err := importer.NewPlan(d.ctx, reader, source)
		assert.ErrorContains(t, err, "connect as the owner")
		assert.ErrorContains(t, err, "row-level security")
		assert.Equal(t, map[string]int{"waiting": 1}, d.run(d.plan(source)).Moved)
	}
}
