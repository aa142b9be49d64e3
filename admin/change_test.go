package admin_test

import (
	"context"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

var allMail = admin.Filter{Tasks: []string{"mail"}}

func TestChangesRefuseAFilterWithNoCondition(t *testing.T) {
	f := setup(t)
	id := f.add(mail.With(""))
	for _, change := range []func(context.Context, admin.Filter) (int64, error){f.Retry, f.Cancel, f.Delete} {
		for _, filter := range []admin.Filter{{}, {Meta: map[string]string{}}} {
			_, err := change(f.ctx, filter)
			assert.ErrorIs(t, err, pgwork.ErrInvalid)
		}
		assert.Zero(t, must(change(f.ctx, admin.Filter{IDs: []int64{}}))(t))
	}
	assert.Equal(t, pgwork.StateReady, f.state(id))
}

func TestRetryRevivesOnlyWhatFailedOrWasCanceled(t *testing.T) {
	f := setup(t)
	succeeded, dead, retrying := f.add(mail.With("")), f.add(mail.With("die")), f.add(mail.With("fail"))
	displaced := f.add(mail.With("die").Unique("k"))
	f.drain()
	later, canceled := f.add(mail.With("").Delay(time.Hour).Unique("k")), f.add(mail.With(""))
	require.NoError(t, f.q.Cancel(f.ctx, f.q.Pool(), canceled))

	assert.EqualValues(t, 3, must(f.Retry(f.ctx, allMail))(t))
	assert.Equal(t, []int64{dead, retrying, canceled}, f.ids(f.Jobs(f.ctx, inState(pgwork.StateReady))))
	assert.Zero(t, must(f.q.Get(f.ctx, dead))(t).Attempt)
	assert.Equal(t, pgwork.StateSucceeded, f.state(succeeded))
	assert.Equal(t, pgwork.StateScheduled, f.state(later))
	assert.Equal(t, pgwork.StateDead, f.state(displaced))
}

func TestBulkChangesGoInBatchesAndReportProgress(t *testing.T) {
	f := setup(t)
	f.addMany(2500, mail.With(""))
	other := f.add(resize.With(""))
	var progress []int64
	c := f.WithProgress(func(changed int64) { progress = append(progress, changed) })
	for _, change := range []func(context.Context, admin.Filter) (int64, error){c.Cancel, c.Retry, c.Delete} {
		progress = nil
		assert.EqualValues(t, 2500, must(change(f.ctx, allMail))(t))
		assert.Equal(t, []int64{1000, 2000, 2500}, progress)
	}
	assert.Equal(t, []int64{other}, f.ids(f.Jobs(f.ctx, admin.Filter{})))
}

func TestAnInterruptedChangeCountsWhatItCommitted(t *testing.T) {
	f := setup(t)
	f.addMany(1500, mail.With(""))
	ctx, interrupt := context.WithCancel(f.ctx)
	defer interrupt()
	changed, err := f.WithProgress(func(int64) { interrupt() }).Delete(ctx, allMail)
	assert.ErrorIs(t, err, context.Canceled)
	assert.EqualValues(t, 1000, changed)
	assert.EqualValues(t, 500, must(f.Count(f.ctx, allMail))(t))
}

func TestAJobThatLeavesTheFilterMeanwhileIsSpared(t *testing.T) {
	f := setup(t)
	revived := f.add(mail.With("die"))
	f.add(mail.With("die"))
	f.drain()
	tx := must(f.q.Pool().Begin(f.ctx))(t)
	defer tx.Rollback(f.ctx)
	must(tx.Exec(f.ctx, fmt.Sprintf("select %s.retry_jobs(array[%d])", quotedSchema, revived)))(t)

	deleted := make(chan int64)
	go func() {
		n, err := f.Delete(f.ctx, inState(pgwork.StateDead))
		assert.NoError(t, err)
		deleted <- n
	}()
	f.eventually("Delete waits for the job", func() (waits bool) {
		return f.q.Pool().QueryRow(f.ctx, `select true from pg_stat_activity
			where datname = current_database() and wait_event_type = 'Lock'`).Scan(&waits) == nil
	})
	require.NoError(t, tx.Commit(f.ctx))
	assert.EqualValues(t, 1, <-deleted)
	assert.Equal(t, pgwork.StateReady, f.state(revived))
}

func TestCancelAndDeleteReachRunningHandlers(t *testing.T) {
	f := setup(t)
	first, canceled := f.hold(slow.With(""))
	second, deleted := f.hold(slow.With(""))
	assert.EqualValues(t, 1, must(f.Cancel(f.ctx, withIDs(first)))(t))
	assert.EqualValues(t, 1, must(f.Delete(f.ctx, inState(pgwork.StateRunning)))(t))
	<-canceled
	<-deleted
	_, err := f.Detail(f.ctx, second)
	assert.ErrorIs(t, err, pgwork.ErrNotFound)
	assert.Zero(t, must(f.Cancel(f.ctx, withIDs(first, second)))(t))
}

func TestDeleteKeepsAParentThatBlocksAJob(t *testing.T) {
	f := setup(t)
	parent := f.add(mail.With("die"))
	f.add(mail.With("die"))
	child := f.add(resize.With("").After(parent))
	f.drain()

	deleted, err := f.Delete(f.ctx, inState(pgwork.StateDead))
	assert.EqualValues(t, 1, deleted)
	assert.ErrorIs(t, err, pgwork.ErrConflict)
	assert.ErrorContains(t, err, fmt.Sprintf("job %d was not deleted, because another job waits for it", parent))
	assert.Equal(t, []int64{parent, child}, f.ids(f.Jobs(f.ctx, admin.Filter{})))
}

func TestDeleteTakesAWholeChain(t *testing.T) {
	f := setup(t)
	last := f.add(mail.With(""))
	for range 69 {
		last = f.add(mail.With("").After(last))
	}
	assert.EqualValues(t, 70, must(f.Delete(f.ctx, allMail))(t))
}

func TestCancelBesideAWorkerAccountsForEveryJob(t *testing.T) {
	f := setup(t)
	const jobs = 5000
	f.addMany(jobs, mail.With(""))
	started, done := make(chan struct{}, jobs), make(chan error)
	go func() {
		done <- f.q.WorkUntilIdle(f.ctx, nil, mail.Handler(func(context.Context, *pgwork.Job[string]) error {
			started <- struct{}{}
			time.Sleep(time.Millisecond)
			return nil
		}))
	}()
	<-started
	canceled := must(f.Cancel(f.ctx, inState(pgwork.StateReady)))(t)
	require.NoError(t, <-done)
	assert.Equal(t, canceled, must(f.Count(f.ctx, inState(pgwork.StateCanceled)))(t))
	assert.EqualValues(t, jobs-canceled, len(started)+1, "no job that had started was canceled")
}

func TestPauseAndResume(t *testing.T) {
	f := setup(t)
	id := f.add(mail.With(""))
	require.NoError(t, f.Pause(f.ctx, "mail"))
	f.drain()
	assert.Equal(t, "Its task is paused.", must(f.Detail(f.ctx, id))(t).Why)
	require.NoError(t, f.Resume(f.ctx, "mail"))
	f.drain()
	assert.Equal(t, pgwork.StateSucceeded, f.state(id))
}
