package test

import (
	"context"
	"fmt"
	"net/url"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// A call that is making progress is never cut off, and one whose worker has frozen is.

var bulkyTask = pgwork.Task[string]{Name: "bulky"}

func (f *fixture) addBulky(jobs int) {
	f.t.Helper()
	for range jobs {
		f.add(bulkyTask.With(strings.Repeat("x", 800_000)))
	}
}

// One claim takes 16 s to arrive, which is many leases.
func TestSlowClaimArrivesAndKeepsItsLease(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addBulky(10)
	proxy := pgtest.NewProxy(t, f.url)
	far := openFixture(t, proxy.URL, pgwork.Options{}, withSetting("statement_timeout", "2s"))
	proxy.Limit(4_000_000)
	f.start(shortLease, succeeding(plainTask)) // would rescue them
	handler, ran := recording(bulkyTask)
	far.start(steadyLease, handler)
	for range 10 {
		receive(t, ran)
	}
	f.awaitEmpty()
	assert.Empty(t, ran)
	assert.Empty(t, f.logs.String()+far.logs.String())
}

func TestStepsAreReadBackOverASlowLink(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	far, proxy := f.proxied()
	task := pgwork.Task[int]{Name: "steps", Backoff: noBackoff, MaxAttempts: 2, Keep: time.Hour}
	id := f.add(task.With(0))
	far.start(pgwork.WorkOptions{}, task.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		for i := range 24 {
			if _, err := pgwork.Step(ctx, job, fmt.Sprint(i), func(context.Context) (string, error) {
				assert.Equal(t, 1, job.Attempt)
				return strings.Repeat("x", 1<<20), nil
			}); err != nil {
				return err
			}
		}
		if job.Attempt == 1 {
			proxy.Limit(16_000_000)
			return errBoom
		}
		return nil
	}))
	f.awaitSQL(`select attempt = 2 from pgwork.jobs`)
	f.awaitState(id, pgwork.StateSucceeded)
}

func TestLargeOutcomeIsStoredOverASlowLink(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	far, proxy := f.proxied()
	proxy.Limit(4_000_000)
	id := f.add(auditTask.With(0))
	far.start(pgwork.WorkOptions{}, auditTask.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
		return job.SetResult(strings.Repeat("x", 5_500_000))
	}))
	f.awaitState(id, pgwork.StateSucceeded)
	assert.Empty(t, far.logs.String())
}

func TestSilentCallIsGivenUp(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	far, proxy := f.proxied()
	handler, ran := recording(plainTask)
	far.start(pgwork.WorkOptions{}, handler).listening()
	require.Positive(t, proxy.BlackholeSenders("begin_call"))
	f.add(plainTask.With(0))
	receive(t, ran)
	assert.Contains(t, far.logs.String(), "stopped answering")
}

var bulkyChild = registerChild("bulky", func(ctx context.Context, q *pgwork.Queue, _ []string) error {
	return q.Work(ctx, &shortLease, bulkyTask.Handler(func(context.Context, *pgwork.Job[string]) error { return nil }))
})

func TestWorkerThatFreezesInAClaimDoesNotKeepItsJobs(t *testing.T) {
	t.Parallel()
	// Each route returns the queue, and the URLs of the worker that freezes and of the one that takes over.
	for name, route := range map[string]func(*testing.T) (f *fixture, frozen, other string){
		"behind PgBouncer": func(t *testing.T) (*fixture, string, string) {
			f := newFixture(t)
			return f, pgtest.PgBouncer(t, f.url) + "&default_query_exec_mode=exec", f.url
		},
		"on a Unix socket": func(t *testing.T) (*fixture, string, string) {
			dir, err := os.MkdirTemp("", "pgwork-socket") // the server's own user can't enter t.TempDir
			require.NoError(t, err)
			t.Cleanup(func() { assert.NoError(t, os.RemoveAll(dir)) })
			require.NoError(t, os.Chmod(dir, 0o777))
			f := openFixture(t, pgtest.Cluster(t, "unix_socket_directories="+dir).URL, pgwork.Options{}).migrated()
			return f, f.url + "&host=" + url.QueryEscape(dir), f.url
		},
		"under another role": func(t *testing.T) (*fixture, string, string) {
			f := openFixture(t, pgtest.Cluster(t).URL, pgwork.Options{}).migrated()
			_, other := f.newWorkerRole()
			return f, f.url, other
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f, frozenURL, otherURL := route(t)
			f.addBulky(9)
			f.add(bulkyTask.With(strings.Repeat("x", 15<<20))) // more than any buffers hold
			// The claim waits at a gate, while its worker is stopped.
			f.exec(`create function gate() returns trigger language plpgsql as
					$$ begin perform pg_advisory_xact_lock_shared(1); return new; end $$;
				create trigger gate before insert on pgwork.lease for each row execute function gate()`)
			gate := f.begin()
			_, err := gate.Exec(f.ctx, `select pg_advisory_xact_lock(1)`)
			require.NoError(t, err)
			child := openFixture(t, frozenURL, pgwork.Options{}).spawn(bulkyChild)
			const waiting = `select exists (select from pg_stat_activity where datname = current_database() and wait_event = $1)`
			f.awaitSQL(waiting, "advisory")
			child.signal(syscall.SIGSTOP)
			require.NoError(t, gate.Rollback(f.ctx))
			f.awaitSQL(waiting, "ClientWrite")

			handler, ran := recording(bulkyTask)
			openFixture(t, otherURL, pgwork.Options{}).start(steadyLease, handler)
			for range 10 {
				receive(t, ran)
			}
		})
	}
}
