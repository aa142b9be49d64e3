package peers

import (
	"context"
	"os/exec"
	"testing"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/importer"
	"github.com/pgwork/pgwork/internal/pgtest"
)

const patience = time.Minute

func TestMain(m *testing.M) { pgtest.Main(m) }

// A database holds a migrated pgwork queue, and whatever peer a test adds.
type database struct {
	*pgwork.Queue
	t    *testing.T
	ctx  context.Context
	url  string
	pool *pgxpool.Pool
}

func newDatabase(t *testing.T) *database {
	t.Helper()
	d := &database{t: t, ctx: t.Context(), url: pgtest.Database(t)}
	d.pool = pgtest.Pool(t, d.url, func(c *pgxpool.Config) { c.MaxConns = 8 })
	var err error
	d.Queue, err = pgwork.New(d.pool, nil)
	require.NoError(t, err)
	require.NoError(t, d.Migrate(d.ctx))
	return d
}

func (d *database) exec(statement string, args ...any) {
	d.t.Helper()
	_, err := d.pool.Exec(d.ctx, statement, args...)
	require.NoError(d.t, err)
}

func query[T any](d *database, statement string, args ...any) (value T) {
	d.t.Helper()
	require.NoError(d.t, d.pool.QueryRow(d.ctx, statement, args...).Scan(&value))
	return value
}

func (d *database) await(condition string) {
	d.t.Helper()
	for deadline := time.Now().Add(patience); !query[bool](d, condition); time.Sleep(10 * time.Millisecond) {
		require.True(d.t, time.Now().Before(deadline), "never true: %s", condition)
	}
}

// graphile returns a command of graphile.mjs, which is killed when the test ends.
func (d *database) graphile(schema, command string) *exec.Cmd {
	d.t.Helper()
	node, err := pgtest.Program("node")
	require.NoError(d.t, err)
	cmd := exec.CommandContext(d.ctx, node, "graphile.mjs", d.url, schema, command)
	cmd.Stderr = d.t.Output()
	_, err = cmd.StdinPipe()
	require.NoError(d.t, err)
	return cmd
}

func (d *database) start(cmd *exec.Cmd) {
	d.t.Helper()
	require.NoError(d.t, cmd.Start())
	d.t.Cleanup(func() { _ = cmd.Wait() })
}

func newGraphileDatabase(t *testing.T) *database {
	t.Helper()
	d := newDatabase(t)
	require.NoError(t, d.graphile("graphile_worker", "migrate").Run())
	return d
}

func (d *database) plan(source importer.Source) *importer.Plan {
	d.t.Helper()
	plan, err := importer.NewPlan(d.ctx, d.Queue, source)
	require.NoError(d.t, err)
	return plan
}

func (d *database) run(plan *importer.Plan) importer.Result {
	d.t.Helper()
	progress := 0
	result, err := plan.Run(d.ctx, func(jobs int) { progress += jobs })
	require.NoError(d.t, err)
	require.Equal(d.t, plan.Len(), progress)
	return result
}

// only returns pgwork's one job of a task.
func (d *database) only(task string) *pgwork.JobInfo {
	d.t.Helper()
	ids := query[[]int64](d, `select array(select id from pgwork.jobs where task = $1)`, task)
	require.Len(d.t, ids, 1, task)
	job, err := d.Get(d.ctx, ids[0])
	require.NoError(d.t, err)
	return job
}
