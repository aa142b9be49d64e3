package test

import (
	"context"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

var bulkChanges = map[string]func(*admin.Client, context.Context, admin.Filter) (int64, error){
	"Cancel": (*admin.Client).Cancel, "Delete": (*admin.Client).Delete,
}

func TestCancelAndDeleteEndChains(t *testing.T) {
	t.Parallel()
	for name, change := range bulkChanges {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			f.start(pgwork.WorkOptions{Concurrency: 20}, keptTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
				time.Sleep(2 * time.Millisecond)
				if job.Then(keptTask.With(job.Payload)); job.Payload%5 > 0 {
					return nil
				}
				return pgx.BeginFunc(f.ctx, f.pool, func(tx pgx.Tx) error { return job.Complete(f.ctx, tx) })
			}))
			for range 5 {
				ids := f.addAll(numbered(keptTask, 20)...)
				f.awaitSQL(`select exists (select from pgwork.jobs where id > $1)`, ids[19]+60)
				_, err := change(admin.New(f.Queue), f.ctx, admin.Filter{Tasks: []string{keptTask.Name}})
				require.NoError(t, err)
				require.Zero(t, queryOne[int](f, `select count(*) from pgwork.jobs where state in ('ready', 'running') or $1`, name == "Delete"))
			}
		})
	}
}

func TestCancelReachesWhatAnOpenCompleteEnqueued(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	runs := f.holdRuns(taskA)
	f.add(taskA.With(0))
	run, tx := f.nextRun(runs, 0), f.begin()
	run.Then(taskA.With(1).Delay(time.Hour))
	require.NoError(t, run.Complete(f.ctx, tx))
	f.add(taskB.With(0)) // it has a higher id than the uncommitted job
	canceled := make(chan int64, 1)
	go func() {
		n, err := admin.New(f.Queue).Cancel(f.ctx, admin.Filter{Tasks: []string{taskA.Name}})
		assert.NoError(t, err)
		canceled <- n
	}()
	f.awaitSQL(`select exists (select from pg_stat_activity where datname = current_database() and wait_event = 'transactionid')`)
	require.NoError(t, tx.Commit(f.ctx))
	require.EqualValues(t, 1, receive(t, canceled))
}

func TestCancelEndsUnderASteadyProducer(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.start(pgwork.WorkOptions{}, taskA.Handler(func(context.Context, *pgwork.Job[int]) error { return nil }))
	ctx, stop := context.WithTimeout(f.ctx, patience)
	stopped := make(chan bool)
	go func() {
		defer close(stopped)
		for ctx.Err() == nil {
			_, _ = f.EnqueueMany(ctx, f.pool, numbered(taskA, 10))
		}
	}()
	f.awaitSQL(`select last_value > 500 from pgwork.job_id`)
	for _, change := range bulkChanges {
		_, err := change(admin.New(f.Queue), ctx, admin.Filter{Tasks: []string{taskA.Name}})
		assert.NoError(t, err)
	}
	stop()
	<-stopped
}
