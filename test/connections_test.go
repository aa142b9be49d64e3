package test

import (
	"context"
	"fmt"
	"os"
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

// How many connections workers use, and what they do when the server refuses one.

func TestWorkersOfOnePoolShareTheirConnections(t *testing.T) {
	t.Parallel()
	const queues, schemas = 60, 3
	f := openFixture(t, pgtest.Database(t), pgwork.Options{})
	shared := pgtest.Pool(t, f.url, withSetting("application_name", "shared"), func(c *pgxpool.Config) {
		c.MaxConns, c.MaxConnIdleTime, c.HealthCheckPeriod = 4, 200*time.Millisecond, 100*time.Millisecond
	})
	for i := range schemas {
		openFixture(t, f.url, pgwork.Options{Schema: fmt.Sprint("q", i)}).migrated()
	}
	var (
		producers []*fixture
		workers   []*testWorker
		ran       []<-chan *pgwork.Job[int]
	)
	task := func(i int) pgwork.Task[int] { return pgwork.Task[int]{Name: fmt.Sprint("task ", i)} }
	for i := range queues {
		q, err := pgwork.New(shared, &pgwork.Options{Schema: fmt.Sprint("q", i%schemas)})
		require.NoError(t, err)
		own := *f
		own.Queue = q
		handler, jobs := recording(task(i))
		producers, ran = append(producers, &own), append(ran, jobs)
		workers = append(workers, own.start(pgwork.WorkOptions{PollInterval: time.Hour, Lease: time.Hour}, handler))
	}
	const sessions = `select count(*) from pg_stat_activity where datname = current_database() and application_name = 'shared'`
	for _, w := range workers {
		w.listening()
		require.Less(t, queryOne[int](f, sessions), 20, "ten and a listener, and some that are closing")
	}
	f.awaitSQL(`select (` + sessions + `) = 1`)

	for _, w := range workers[:queues-schemas] {
		w.stop()
	}
	for i := queues - schemas; i < queues; i++ { // those that remain still hear of their jobs
		producers[i].add(task(i).With(i))
		assert.Equal(t, i, receive(t, ran[i]).Payload)
		workers[i].stop()
	}
	f.awaitSQL(`select (` + sessions + `) = 0`)
}

func TestWorkerWithLongSettingsLeavesAnIdleDatabaseAlone(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	idle := openFixture(t, f.url, pgwork.Options{}, withSetting("application_name", "idle"))
	idle.start(pgwork.WorkOptions{PollInterval: time.Hour, Lease: time.Hour}, succeeding(plainTask)).listening()
	f.awaitSQL(`select max(state_change) < now() - interval '6 s' from pg_stat_activity
		where datname = current_database() and application_name = 'idle'`)
}

// newWorkerRole makes a role that may work on the fixture's queue.
func (f *fixture) newWorkerRole() (name, dbURL string) {
	f.t.Helper()
	name, dbURL = f.newRole()
	f.exec(`grant usage on schema pgwork to ` + name + `; grant execute on all functions in schema pgwork to ` + name)
	return name, dbURL
}

// addOrphan adds a job whose worker has died.
func (f *fixture) addOrphan(job pgwork.Spec) int64 {
	f.t.Helper()
	id := f.add(job)
	child := f.spawn(hangingChild)
	child.line()
	child.kill()
	return id
}

func TestRoleWithTwoConnectionsRescuesAndWorks(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	role, dbURL := f.newWorkerRole()
	f.exec(`alter role ` + role + ` connection limit 2`)
	limited := openFixture(t, dbURL, pgwork.Options{})
	orphan := f.addOrphan(auditTask.With(0))
	limited.start(steadyLease, succeeding(auditTask), plainTask.Handler(func(context.Context, *pgwork.Job[int]) error {
		return pgwork.Snooze(time.Millisecond) // keeps claims and outcomes side by side
	})).listening()
	f.addAll(numbered(plainTask, 20)...)
	f.awaitState(orphan, pgwork.StateSucceeded)
	assert.NotContains(t, limited.logs.String(), "database call failed")
}

func TestListenerGivesWayWhenOnlyOneConnectionIsLeft(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	role, dbURL := f.newWorkerRole()
	handler, ran := recording(plainTask)
	openFixture(t, dbURL, pgwork.Options{}).start(pgwork.WorkOptions{}, handler).listening()
	f.exec(`alter role ` + role + ` connection limit 1`)
	f.exec(`select pg_terminate_backend(pid, 30000) from pg_stat_activity where usename = $1 and query !~ 'listen|ping'`, role)
	f.add(plainTask.With(0))
	receive(t, ran)
}

func TestCallThatKeepsFailingDoesNotStopRescue(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	orphan := f.addOrphan(auditTask.With(0))
	f.add(plainTask.With(0).Delay(time.Millisecond))
	f.exec(`create function refuse() returns trigger language plpgsql as $$ begin raise 'not today'; end $$;
		create trigger refuse before update on pgwork.job for each row when (old.state = 'scheduled') execute function refuse()`)
	f.start(steadyLease, succeeding(auditTask), succeeding(plainTask))
	f.awaitState(orphan, pgwork.StateSucceeded)
	assert.Contains(t, f.logs.String(), "not today")
}

func TestWorkUntilIdleRescuesOnAServerThatHasJustStarted(t *testing.T) {
	t.Parallel()
	server := pgtest.Cluster(t)
	f := openFixture(t, server.URL, pgwork.Options{}).migrated()
	orphan := f.addOrphan(auditTask.With(0))
	f.awaitSQL(`select expires_at < now() from pgwork.lease`)
	require.NoError(t, server.Restart(f.ctx))
	f.pool.Reset()
	f.drain(pgwork.WorkOptions{}, succeeding(auditTask))
	assert.Equal(t, pgwork.StateSucceeded, f.job(orphan).State)
}

func TestWorkerReconnectsWhenItsRoleIsRotated(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	old, dbURL := f.newWorkerRole()
	next, _ := f.newWorkerRole()
	var role atomic.Pointer[string]
	role.Store(&old)
	rotating := openFixture(t, dbURL, pgwork.Options{}, func(c *pgxpool.Config) {
		c.BeforeConnect = func(_ context.Context, settings *pgx.ConnConfig) error {
			settings.User, settings.Password = *role.Load(), *role.Load()
			return nil
		}
	})
	handler, runs := holding(t, plainTask)
	w := rotating.start(steadyLease, handler).listening()
	f.add(plainTask.With(0))
	run := receive(t, runs)

	role.Store(&next)
	f.exec(`drop owned by ` + old)
	f.awaitSQL(`select not exists (select from pg_stat_activity where usename = $1 and query like '%renew%')
		and (select expires_at > now() + $2 from pgwork.lease)`, old, steadyLease.Lease*9/10)
	f.add(plainTask.With(1))
	receive(t, runs).finish(nil)
	assert.NoError(t, context.Cause(run.ctx))
	run.finish(nil)
	f.awaitEmpty()

	f.exec(`drop owned by ` + next)
	assert.ErrorContains(t, w.wait(), "lacks a grant")
}

func TestWrongPasswordBehindPgBouncerEndsWork(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	role, dbURL := f.newWorkerRole()                // its name is its password
	users, err := os.CreateTemp("", "pgwork-users") // in t.TempDir, PgBouncer's own user couldn't read it
	require.NoError(t, err)
	defer os.Remove(users.Name())
	fmt.Fprintf(users, "%q %q\n", role, role)
	require.NoError(t, users.Chmod(0o644))
	require.NoError(t, users.Close())

	for _, method := range []string{"md5", "scram-sha-256"} {
		pooled := pgtest.PgBouncer(t, dbURL, "auth_type="+method, "auth_file="+users.Name())
		wrong := openFixture(t, pooled, pgwork.Options{}, func(c *pgxpool.Config) { c.ConnConfig.Password = "wrong" })
		assert.ErrorContains(t, wrong.start(pgwork.WorkOptions{}, succeeding(plainTask)).wait(), "connection settings", method)
	}
}
