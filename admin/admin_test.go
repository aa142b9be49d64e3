package admin_test

import (
	"context"
	"errors"
	"iter"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// The schema's name needs quoting wherever it is used.
const (
	schema       = `Odd "q" @x`
	quotedSchema = `"Odd ""q"" @x"`
)

var (
	mail   = pgwork.Task[string]{Name: "mail", Keep: time.Hour, Backoff: func(int) time.Duration { return time.Hour }}
	resize = pgwork.Task[string]{Name: "resize"}
	// slow holds its jobs until they are canceled or the test ends.
	slow = pgwork.Task[string]{Name: "slow"}
)

// obey ends a job as its payload says.
func obey(_ context.Context, job *pgwork.Job[string]) error {
	switch job.Payload {
	case "die":
		return pgwork.Permanent(errors.New("Mailbox 100% full"))
	case "fail":
		return errors.New("timeout")
	}
	return nil
}

func must[V any](v V, err error) func(testing.TB) V {
	return func(tb testing.TB) V {
		tb.Helper()
		require.NoError(tb, err)
		return v
	}
}

func inState(states ...pgwork.State) admin.Filter { return admin.Filter{States: states} }

func withIDs(ids ...int64) admin.Filter { return admin.Filter{IDs: ids} }

type fixture struct {
	*admin.Client
	t   *testing.T
	ctx context.Context
	url string
	q   *pgwork.Queue
}

func connect(t *testing.T, url string) fixture {
	q := must(pgwork.New(pgtest.Pool(t, url), &pgwork.Options{Schema: schema, Logger: slog.New(slog.DiscardHandler)}))(t)
	return fixture{admin.New(q), t, t.Context(), url, q}
}

func migrated(t *testing.T, url string) fixture {
	f := connect(t, url)
	require.NoError(t, f.q.Migrate(f.ctx))
	return f
}

func setup(t *testing.T) fixture {
	t.Parallel()
	return migrated(t, pgtest.Database(t))
}

func (f fixture) add(spec pgwork.Spec) int64 {
	f.t.Helper()
	return must(f.q.Enqueue(f.ctx, f.q.Pool(), spec))(f.t).ID
}

func (f fixture) addMany(n int, spec pgwork.Spec) (ids []int64) {
	f.t.Helper()
	for _, receipt := range must(f.q.EnqueueMany(f.ctx, f.q.Pool(), slices.Repeat([]pgwork.Spec{spec}, n)))(f.t) {
		ids = append(ids, receipt.ID)
	}
	return ids
}

func (f fixture) exec(sql string) {
	f.t.Helper()
	must(f.q.Pool().Exec(f.ctx, sql))(f.t)
}

// drain runs the mail jobs that can run now.
func (f fixture) drain() {
	f.t.Helper()
	require.NoError(f.t, f.q.WorkUntilIdle(f.ctx, nil, mail.Handler(obey)))
}

// hold starts a worker, and returns once it runs a new slow job. The channel closes when that is canceled.
func (f fixture) hold(spec pgwork.Spec) (id int64, canceled <-chan struct{}) {
	f.t.Helper()
	id = f.add(spec)
	started, done := make(chan context.Context, 100), make(chan error)
	go func() {
		done <- f.q.Work(f.ctx, &pgwork.WorkOptions{Concurrency: 1}, slow.Handler(func(ctx context.Context, _ *pgwork.Job[string]) error {
			started <- ctx
			<-f.ctx.Done()
			return nil
		}))
	}()
	f.t.Cleanup(func() { require.NoError(f.t, <-done) })
	return id, (<-started).Done()
}

func (f fixture) state(id int64) pgwork.State {
	f.t.Helper()
	return must(f.q.Get(f.ctx, id))(f.t).State
}

func (f fixture) ids(jobs iter.Seq2[*pgwork.JobInfo, error]) (ids []int64) {
	f.t.Helper()
	for job, err := range jobs {
		require.NoError(f.t, err)
		ids = append(ids, job.ID)
	}
	return ids
}

func idsOf(jobs []*pgwork.JobInfo) (ids []int64) {
	for _, job := range jobs {
		ids = append(ids, job.ID)
	}
	return ids
}

// allPages follows a list to its end.
func allPages[T any](t *testing.T, limit int, read func(admin.PageOptions) (admin.Page[T], error)) (items []T) {
	t.Helper()
	for opts := (admin.PageOptions{Limit: limit}); ; {
		page := must(read(opts))(t)
		require.LessOrEqual(t, len(page.Items), limit)
		items = append(items, page.Items...)
		if page.Next == "" {
			return items
		}
		require.Equal(t, len(page.Items) < limit, page.Partial)
		require.NotEqual(t, opts.After, page.Next)
		opts.After = page.Next
	}
}

func (f fixture) pagedIDs(filter admin.Filter, limit int) []int64 {
	f.t.Helper()
	return idsOf(allPages(f.t, limit, func(opts admin.PageOptions) (admin.Page[*pgwork.JobInfo], error) {
		return f.JobPage(f.ctx, filter, opts)
	}))
}

func (f fixture) eventually(what string, condition func() bool) {
	f.t.Helper()
	require.Eventually(f.t, condition, time.Minute, 10*time.Millisecond, what)
}
