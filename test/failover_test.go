package test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestUIDIsTheSameUntilAKeyReplacesThePayload(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	task := pgwork.Task[int]{Name: "twice", MaxAttempts: 3, Backoff: func(attempt int) time.Duration { return time.Duration(attempt-1) * time.Hour }}
	id := f.add(task.With(0).Debounce("k"))
	uid := f.job(id).UID()
	require.Regexp(t, `^[0-9-]{1,36}$`, uid)
	runs := f.holdRuns(task)
	failWith := func(payload int, uid string, err error) {
		t.Helper()
		run := f.nextRun(runs, payload)
		require.Equal(t, uid, run.UID())
		run.finish(err)
	}
	failWith(0, uid, errAttempt)
	failWith(0, uid, pgwork.Permanent(errAttempt))
	f.awaitState(id, pgwork.StateDead)
	f.exec(`select pgwork.retry_jobs($1)`, []int64{id})
	failWith(0, uid, pgwork.Snooze(time.Hour))
	f.awaitState(id, pgwork.StateScheduled)
	require.Equal(t, id, f.add(task.With(1).Unique("k")))
	require.Equal(t, uid, f.job(id).UID(), "an enqueue that is ignored changes nothing")

	// One transaction replaces it twice.
	tx, seen := f.begin(), map[string]bool{uid: true}
	for _, spec := range []pgwork.Spec{task.With(2).Throttle("k"), task.With(3).Debounce("k")} {
		require.Equal(t, id, f.addIn(tx, spec))
		info := pgwork.JobInfo{ID: id}
		require.NoError(t, tx.QueryRow(f.ctx, `select created_at from pgwork.jobs`).Scan(&info.CreatedAt))
		uid = info.UID()
		require.False(t, seen[uid])
		seen[uid] = true
	}
	require.NoError(t, tx.Commit(f.ctx))
	failWith(3, uid, nil)
}

// The standby lacks 100 jobs that an old worker is still running, and gives their ids to new ones.
func TestFailoverThatLosesCommitsConfusesNoOldJobWithANewOne(t *testing.T) {
	t.Parallel()
	const jobs = 100
	opts := pgwork.WorkOptions{Concurrency: jobs, Lease: 2 * time.Minute}
	handler, runs := holding(t, plainTask)
	startAll := func(f *fixture) (*testWorker, map[int64]*heldRun[int]) {
		f.addAll(numbered(plainTask, jobs)...)
		w, byID := f.start(opts, handler), map[int64]*heldRun[int]{}
		for range jobs {
			run := receive(t, runs)
			byID[run.ID] = run
		}
		return w, byID
	}

	primary := pgtest.Cluster(t)
	old, proxy := openFixture(t, primary.URL, pgwork.Options{}).migrated().proxied()
	standby, err := primary.AsyncStandby(old.ctx)
	require.NoError(t, err)
	t.Cleanup(func() { _ = standby.Close() })
	require.NoError(t, standby.CatchUp(old.ctx, primary))
	require.NoError(t, standby.Stop())
	oldWorker, stale := startAll(old)
	old.stepOf(stale[1], "before", 0)

	proxy.Cut()
	require.NoError(t, primary.Stop())
	require.NoError(t, standby.Restart(old.ctx))
	require.NoError(t, standby.Promote(old.ctx))
	f := openFixture(t, standby.URL, pgwork.Options{})
	_, fresh := startAll(f)
	uids := map[string]bool{}
	for id, run := range fresh {
		require.Contains(t, stale, id)
		uids[run.UID()], uids[stale[id].UID()] = true, true
	}
	require.Len(t, uids, 2*jobs)

	const leases = `select array_agg(id order by id) from pgwork.lease`
	before := queryOne[[]int64](f, leases)
	f.stepOf(fresh[2], "s", 2)
	require.NoError(t, proxy.Retarget(standby.URL))
	proxy.Restore()
	for _, id := range []int64{1, 2} {
		_, err = pgwork.Step(f.ctx, stale[id].Job, "s", yielding(-1))
		assert.ErrorIs(t, err, pgwork.ErrClaimLost, "a step of job %d", id)
	}
	tx := f.begin()
	require.ErrorIs(t, stale[3].Complete(f.ctx, tx), pgwork.ErrClaimLost)
	require.NoError(t, tx.Commit(f.ctx))
	receive(t, stale[4].ctx.Done()) // long before the lease's end, so its renewal was refused
	for id, run := range stale {
		if id%3 == 0 {
			run.Then(auditTask.With(0))
		}
		run.finish([]error{nil, nil, pgwork.Permanent(errAttempt)}[id%3])
	}
	oldWorker.stop()

	assert.Equal(t, before, queryOne[[]int64](f, leases))
	assert.Equal(t, jobs, f.jobsInView())
	assert.Equal(t, jobs, queryOne[int](f, `select count(*) from pgwork.jobs where state = 'running'`))
	assert.Equal(t, 1, f.stepOf(fresh[1], "s", 1))
	for _, run := range fresh {
		assert.NoError(t, run.ctx.Err())
		run.finish(nil)
	}
	f.awaitSQL(`select not exists (select from pgwork.job)`)
}

func TestWorkerMendsJobIDsThatALogicalCutOverLeftBehind(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.add(auditTask.With(0))
	f.exec(`select setval('pgwork.job_id', 5000000)`)
	gone := f.add(plainTask.With(0).UniqueFor("k", time.Hour)) // only its key will remember this id
	handler, _ := recording(plainTask)
	f.drain(pgwork.WorkOptions{}, handler)
	require.Equal(t, gone+1, f.add(plainTask.With(0)), "a sequence that is ahead is left alone")

	f.drain(pgwork.WorkOptions{}, handler)
	f.exec(`alter sequence pgwork.job_id restart`)
	f.drain(pgwork.WorkOptions{}, handler)
	assert.Greater(t, f.add(plainTask.With(0)), gone)
}
