package test

import (
	"context"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// countWakeUps listens on the queue's channel. The function returns how many wake-ups were sent
// since its last call.
func (f *fixture) countWakeUps() func() int {
	f.t.Helper()
	conn, err := pgx.Connect(f.ctx, f.url)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = conn.Close(context.Background()) })
	_, err = conn.Exec(f.ctx, `listen pgwork`)
	require.NoError(f.t, err)
	return func() (count int) {
		_, err := conn.Exec(f.ctx, `notify pgwork, 'counted'`) // notifications arrive in commit order
		require.NoError(f.t, err)
		for {
			n, err := conn.WaitForNotification(f.ctx)
			require.NoError(f.t, err)
			switch n.Payload {
			case "counted":
				return count
			case "":
				count++
			}
		}
	}
}

// awaitRest waits out the extra looks that follow a worker's start or a wake-up.
func (f *fixture) awaitRest() {
	f.t.Helper()
	f.awaitClock(time.Second)
}

func TestIdleWorkerIsWokenByACommit(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(plainTask)
	tx := f.begin()
	f.addIn(tx, plainTask.With(0))
	f.awaitRest()
	require.NoError(t, tx.Commit(f.ctx))
	f.nextRun(runs, 0)
}

func TestWakeUpIsSentOnceForRowsThatWereInserted(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	wakeUps := f.countWakeUps()
	f.addAll(numbered(plainTask, 1000)...)
	assert.Equal(t, 1, wakeUps())
	assert.Equal(t, 1, queryOne[int](f, `select count(*) from pgwork.job where rings`), "the trigger fires for one row")

	unique := plainTask.With(0).Unique("k")
	f.add(unique)
	assert.Equal(t, 1, wakeUps())
	f.add(unique)
	assert.Zero(t, wakeUps(), "nothing was inserted")
	f.addAll(unique, plainTask.With(1))
	assert.Equal(t, 1, wakeUps(), "only the second was inserted")
}

func TestEarlyConstraintCheckSilencesNobody(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	wakeUps := f.countWakeUps()
	const add, check = `select pgwork.add_job('t')`, `SET CONSTRAINTS ALL IMMEDIATE`
	for _, statements := range [][]string{
		{check, add},
		{add, check},
		{add, `do $$ begin execute 'set con' || 'straints all immediate'; end $$`},
		{add, `/* ` + strings.Repeat("trace ", 100) + `*/ ` + check},
	} {
		tx := f.begin()
		for _, statement := range statements {
			_, err := tx.Exec(f.ctx, statement)
			require.NoError(t, err)
		}
		f.add(plainTask.With(0))
		assert.Equal(t, 1, wakeUps(), "beside %.50q", statements)
		require.NoError(t, tx.Commit(f.ctx))
		assert.Equal(t, 1, wakeUps(), "from %.50q", statements)
	}
}

func TestPreparedEnqueueSilencesNobody(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Cluster(t, "max_prepared_transactions=1").URL, pgwork.Options{}).migrated()
	wakeUps := f.countWakeUps()
	f.exec(`begin; set local pgwork.notify = off; select pgwork.add_job('t'); prepare transaction 'x'`)
	f.add(plainTask.With(0))
	assert.Equal(t, 1, wakeUps())
}

func TestCommitsOnASlowDiskDoNotQueueUpToNotify(t *testing.T) {
	t.Parallel()
	const clients, each = 64, 5
	f := openFixture(t, pgtest.Cluster(t, "fsync=on", "commit_siblings=0").URL, pgwork.Options{}).migrated()
	slow := openFixture(t, f.url, pgwork.Options{}, withSetting("commit_delay", "100000"), func(c *pgxpool.Config) { c.MaxConns = clients })
	f.start(neverPolling, succeeding(plainTask)).listening()
	wakeUps := f.countWakeUps()
	var producers sync.WaitGroup
	for range clients {
		producers.Go(func() {
			for i := range each {
				_, err := slow.Enqueue(f.ctx, slow.pool, plainTask.With(i))
				assert.NoError(t, err)
			}
		})
	}
	producers.Wait()
	// Each notifying commit has a flush to itself, and the others share theirs.
	assert.Less(t, wakeUps(), clients*each/4)
	f.awaitEmpty() // those that kept quiet are found too
}

func TestEverythingWorksWithNotifyOff(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{}, withSetting("pgwork.notify", "off")).migrated()
	wakeUps := f.countWakeUps()
	handler, runs := holding(t, auditTask)
	w := f.start(pgwork.WorkOptions{PollInterval: 100 * time.Millisecond}, handler)
	w.awaitConnected(true)
	f.awaitRest()
	id := f.add(auditTask.With(0).Delay(time.Millisecond))
	for _, outcome := range []error{errBoom, pgwork.Snooze(time.Millisecond), nil} {
		f.nextRun(runs, 0).finish(outcome)
	}
	f.awaitState(id, pgwork.StateSucceeded)
	assert.Zero(t, wakeUps())
	assert.False(t, w.status.Load().Listening)
	assert.NotContains(t, f.logs.String(), "LISTEN")
}

func TestTerminatedListenerMissesNoJob(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	proxy := pgtest.NewProxy(t, f.url)
	opts := neverPolling
	opts.ListenPool = pgtest.Pool(t, proxy.URL, withSetting("application_name", "listener"))
	handler, runs := holding(t, plainTask)
	w := f.start(opts, handler).listening()
	f.awaitRest()

	proxy.Blackhole() // widens the gap
	require.True(t, queryOne[bool](f, `select pg_terminate_backend(pid, 30000) from pg_stat_activity
		where datname = current_database() and application_name = 'listener'`))
	f.add(plainTask.With(0))
	proxy.Restore()
	f.nextRun(runs, 0)

	w.listening()
	f.awaitRest()
	f.add(plainTask.With(1))
	f.nextRun(runs, 1)
	assert.Zero(t, opts.ListenPool.Stat().AcquireCount())
}

func TestSilentListenerIsNoticedAndReplaced(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	far, proxy := f.proxied()
	runs := far.holdRuns(plainTask)
	f.awaitRest()
	require.Equal(t, 1, proxy.BlackholeSenders("listen "))
	f.add(plainTask.With(0))
	f.nextRun(runs, 0)
	assert.Contains(t, far.logs.String(), "lost the LISTEN connection")
}
