package test

import (
	"bytes"
	"context"
	"io"
	"net"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// Promise 7: Work outlives outages.

func (w *testWorker) awaitConnected(want bool) {
	w.t.Helper()
	w.awaitStatus("connected, or not", func(s pgwork.Status) bool { return s.Connected == want })
}

// PostgreSQL raises this while its notification queue is full, and near transaction id wraparound.
func TestOutcomeIsHeldWhileTheServerIsAtALimit(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(plainTask.With(0))
	f.exec(`create sequence tries;
		create function at_limit() returns trigger language plpgsql as
			$$ begin if nextval('public.tries') < 3 then raise program_limit_exceeded; end if; return old; end $$;
		create trigger at_limit before delete on pgwork.job for each row execute function at_limit()`)
	f.start(pgwork.WorkOptions{}, succeeding(plainTask))
	f.awaitState(id, stateGone)
}

func TestOutcomeHeldThroughAnOutageIsStored(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	far, proxy := f.proxied()
	handler, runs := holding(t, auditTask)
	w := far.start(shortLease, handler)
	id := f.add(auditTask.With(0))
	run := receive(t, runs)
	proxy.Cut()
	run.finish(nil)
	w.awaitConnected(false)
	f.awaitClock(3 * shortLease.Lease)
	assert.Equal(t, 1, strings.Count(far.logs.String(), "database call failed"), "an outage is logged once")

	proxy.Restore()
	assert.Equal(t, 1, f.awaitState(id, pgwork.StateSucceeded).Attempt)
	later := f.add(auditTask.With(1))
	assert.Equal(t, later, receive(t, runs).ID, "no second run")
}

func TestNothingIsRescuedFromTheSurvivorsOfAnOutage(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	slow, slowProxy := f.proxied()
	quick, quickProxy := f.proxied()
	handler, runs := holding(t, auditTask)
	slow.start(shortLease, handler)
	id := f.add(auditTask.With(0))
	run := receive(t, runs)
	first := quick.start(shortLease, handler).listening()

	quickProxy.Cut()
	slowProxy.Cut()
	run.finish(nil)
	first.awaitConnected(false)
	f.awaitSQL(`select expires_at < now() from pgwork.lease`)
	quickProxy.Restore()
	first.awaitConnected(true)
	f.awaitClock(200 * time.Millisecond) // several rounds of its upkeep
	slowProxy.Restore()
	f.awaitState(id, pgwork.StateSucceeded)
	assert.Empty(t, runs)
}

func TestWorkOutlivesACrashOfPostgreSQL(t *testing.T) {
	t.Parallel()
	server := pgtest.Cluster(t)
	f := openFixture(t, server.URL, pgwork.Options{}).migrated()
	handler, runs := holding(t, auditTask)
	w := f.start(shortLease, handler)
	id := f.add(auditTask.With(0))
	run := receive(t, runs)

	require.NoError(t, server.Stop())
	newcomer := f.start(shortLease, handler) // starts with no server to talk to
	receive(t, run.ctx.Done())
	run.finish(nil)
	require.NoError(t, server.Restart(f.ctx))
	f.pool.Reset()
	f.awaitState(id, pgwork.StateSucceeded)
	w.listening().stop()
	newcomer.listening()
	later := f.add(auditTask.With(1))
	assert.Equal(t, later, receive(t, runs).ID, "no second run")
}

func TestConnectionsThatTurnReadOnlyAreDropped(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Cluster(t).URL, pgwork.Options{}).migrated()
	handler, runs := holding(t, plainTask)
	f.start(pgwork.WorkOptions{}, handler).listening()
	f.add(plainTask.With(0))
	run := receive(t, runs)

	// Open sessions take up the server's setting. New ones get the database's, which overrides it.
	f.exec(`alter database postgres set default_transaction_read_only = off`)
	f.exec(`alter system set default_transaction_read_only = on`)
	f.exec(`select pg_reload_conf()`)
	f.awaitSQL(`select current_setting('transaction_read_only')::boolean`)
	f.pool.Reset()
	run.finish(nil)
	f.add(plainTask.With(1))
	receive(t, runs).finish(nil)
	f.awaitEmpty()
	assert.Contains(t, f.logs.String(), "25006")
}

// forgetfulConn loses the reply to the first transaction that calls a function, once it has committed.
type forgetfulConn struct {
	net.Conn
	function string
	lost     *atomic.Bool
	doomed   atomic.Bool
}

func (c *forgetfulConn) Write(p []byte) (int, error) {
	if bytes.Contains(p, []byte("."+c.function+"(")) && bytes.Contains(p, []byte("commit\x00")) && !c.lost.Swap(true) {
		c.doomed.Store(true)
	}
	return c.Conn.Write(p)
}

func (c *forgetfulConn) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.doomed.Load() {
		return 0, io.ErrUnexpectedEOF
	}
	return n, err
}

// losingReplyTo returns the same queue, through a network that loses one reply.
func (f *fixture) losingReplyTo(function string) *fixture {
	var lost atomic.Bool
	f.t.Cleanup(func() { assert.True(f.t, lost.Load(), "no reply to %s was lost", function) })
	return openFixture(f.t, pgtest.NewProxy(f.t, f.url).URL, pgwork.Options{}, func(c *pgxpool.Config) {
		c.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe // sends each statement's text
		dial := c.ConnConfig.DialFunc
		c.ConnConfig.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			return &forgetfulConn{Conn: conn, function: function, lost: &lost}, err
		}
	})
}

func TestClaimWhoseReplyIsLostExpires(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	id := f.add(auditTask.With(0).MaxAttempts(1))
	handler, ran := recording(auditTask)
	far := f.losingReplyTo("claim_jobs")
	far.start(shortLease, handler)
	f.awaitState(id, pgwork.StateSucceeded)
	assert.Len(t, ran, 1)
	eventually(t, "the rescue is logged", func() bool { return strings.Contains(far.logs.String(), "took jobs back") })
}

func TestOutcomeWhoseReplyIsLostIsStoredOnce(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		outcome error
		left    []string
	}{
		"success": {nil, []string{"audit ready 0"}},
		"failure": {errBoom, []string{"lossy scheduled 1"}},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			task := pgwork.Task[int]{Name: "lossy", Backoff: func(int) time.Duration { return time.Hour }}
			f.add(task.With(0))
			f.losingReplyTo("settle_jobs").drain(pgwork.WorkOptions{}, task.Handler(func(_ context.Context, job *pgwork.Job[int]) error {
				job.Then(auditTask.With(0))
				return c.outcome
			}))
			assert.Equal(t, c.left, queryOne[[]string](f, `select array_agg(concat_ws(' ', task, state, attempt)) from pgwork.jobs`))
		})
	}
}

func TestWorkReturnsWhatWaitingCannotMend(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{})
	handler := succeeding(plainTask)
	err := f.start(pgwork.WorkOptions{}).wait()
	assert.ErrorIs(t, err, pgwork.ErrInvalid)
	assert.ErrorContains(t, err, "no handlers")

	err = f.start(pgwork.WorkOptions{}, handler).wait()
	assert.ErrorIs(t, err, pgwork.ErrSchema)
	assert.ErrorContains(t, err, "Migrate")

	lost := openFixture(t, f.url, pgwork.Options{}, func(c *pgxpool.Config) { c.ConnConfig.Database += "_missing" })
	assert.ErrorContains(t, lost.start(pgwork.WorkOptions{}, handler).wait(), "connection settings")

	f.migrated()
	outsider := openFixture(t, f.url, pgwork.Options{}, withSetting("role", "pg_monitor"))
	assert.ErrorContains(t, outsider.start(pgwork.WorkOptions{}, handler).wait(), "lacks a grant")

	w := f.start(pgwork.WorkOptions{}, handler).listening()
	f.exec(`alter schema pgwork rename to moved`)
	assert.ErrorIs(t, w.wait(), pgwork.ErrSchema)
}

// withSetting gives every connection of a pool a PostgreSQL setting.
func withSetting(name, value string) func(*pgxpool.Config) {
	return func(c *pgxpool.Config) { c.ConnConfig.RuntimeParams[name] = value }
}
