package test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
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
