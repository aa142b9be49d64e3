package test

import (
	"context"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

var (
	// An announcer's Then is a debounced job whose key is the announcer's payload.
	announcer = pgwork.Task[string]{Name: "announcer"}
	announced = pgwork.Task[string]{Name: "announced"}
)

func announcement(key string) pgwork.Spec { return announced.With(key).Debounce(key) }

// announcing starts a worker, and runs an announcer for each key.
func (f *fixture) announcing(keys []string) {
	f.t.Helper()
	var jobs []pgwork.Spec
	for _, key := range keys {
		jobs = append(jobs, announcer.With(key))
	}
	f.addAll(jobs...)
	var ran atomic.Int64
	f.start(pgwork.WorkOptions{}, announcer.Handler(func(_ context.Context, job *pgwork.Job[string]) error {
		job.Then(announcement(job.Payload))
		ran.Add(1)
		return nil
	}))
	eventually(f.t, "all have run", func() bool { return ran.Load() == int64(len(keys)) })
}

// runLane has that worker run a lane of announcers, whose keys nobody else uses.
func (f *fixture) runLane() {
	f.t.Helper()
	var jobs []pgwork.Spec
	for i := range 20 {
		jobs = append(jobs, announcer.With(fmt.Sprint("free ", i)).Lane("unrelated"))
	}
	f.awaitState(f.addAll(jobs...)[len(jobs)-1], stateGone)
}

func (f *fixture) jobsOf(task string) int {
	f.t.Helper()
	return queryOne[int](f, `select count(*) from pgwork.jobs where task = $1`, task)
}

func thousandKeys(distinct int) []string {
	keys := make([]string, 1000)
	for i := range keys {
		keys[i] = fmt.Sprint("k", i%distinct)
	}
	return keys
}

func TestOnlyOutcomesWhoseKeysAreHeldWait(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		distinct  int
		committed bool
	}{"one new key": {1, false}, "one old key": {1, true}, "many new keys": {1000, false}, "many old keys": {1000, true}} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var settles atomic.Int64
			f := openFixture(t, pgtest.Database(t), pgwork.Options{}, functionCalls(func(sql string, _ []any) {
				if strings.Contains(sql, "settle_jobs") {
					settles.Add(1)
				}
			}).trace).migrated()
			keys, tx := thousandKeys(c.distinct), f.begin()
			var held []pgwork.Spec
			for _, key := range keys[:c.distinct] {
				held = append(held, announcement(key))
			}
			if c.committed {
				f.addAll(held...)
			}
			_, err := f.EnqueueMany(f.ctx, tx, held)
			require.NoError(t, err)

			f.announcing(keys)
			f.runLane()
			require.Equal(t, len(keys), f.jobsOf(announcer.Name))
			require.NoError(t, tx.Rollback(f.ctx))
			f.awaitSQL(`select not exists (select from pgwork.jobs where task = 'announcer') and not exists (select from pgwork.lease)`)
			assert.Equal(t, c.distinct+20, f.jobsOf(announced.Name))
			assert.Less(t, settles.Load(), int64(len(keys)/2), "they aren't tried one by one")
		})
	}
}

func TestOutcomesGetAKeyThatIsNeverFree(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.add(announcement("k0"))
	long := f.begin()
	f.addIn(long, announcement("held throughout"))
	var producers sync.WaitGroup
	var stop atomic.Bool
	defer producers.Wait()
	defer stop.Store(true)
	for range 4 {
		tx := f.begin()
		require.NoError(t, tx.Rollback(f.ctx))
		producers.Go(func() {
			for !stop.Load() {
				assert.NoError(t, pgx.BeginFunc(f.ctx, tx.Conn(), func(tx pgx.Tx) error {
					_, err := f.Enqueue(f.ctx, tx, announcement("k0"))
					if err == nil {
						_, err = tx.Exec(f.ctx, `select pg_sleep(0.05)`)
					}
					return err
				}))
			}
		})
	}
	f.announcing(append(thousandKeys(1), "held throughout"))
	f.runLane()
	f.awaitSQL(`select array_agg(payload::text) = array['"held throughout"'] from pgwork.jobs where task = 'announcer'`)
	require.NoError(t, long.Commit(f.ctx))
}

func TestOutcomeThatWaitsForAParentsCommitWaitsAlone(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tx := f.begin()
	parents := []int64{f.addIn(tx, auditTask.With(0)), f.add(auditTask.With(1))}
	f.addAll(numbered(plainTask, 3)...)
	f.start(pgwork.WorkOptions{}, plainTask.BatchHandler(3, func(_ context.Context, jobs []*pgwork.Job[int]) error {
		for _, job := range jobs {
			if job.Payload < len(parents) {
				job.Then(announced.With("").After(parents[job.Payload]))
			}
		}
		return nil
	}))
	f.awaitSQL(`select array_agg(payload::text) = '{0}' from pgwork.jobs where task = $1`, plainTask.Name)
	require.NoError(t, tx.Commit(f.ctx))
	eventually(t, "both children exist", func() bool { return f.jobsOf(announced.Name) == 2 })
}
