package test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

// batchesRun works taskA in batches until it is idle, and returns the payloads of each.
func (f *fixture) batchesRun(size int) (batches [][]int) {
	f.t.Helper()
	f.drain(oneAtATime, taskA.BatchHandler(size, func(_ context.Context, jobs []*pgwork.Job[int]) error {
		var payloads []int
		for _, job := range jobs {
			payloads = append(payloads, job.Payload)
		}
		batches = append(batches, payloads)
		return nil
	}))
	return batches
}

func (f *fixture) statesOf(ids []int64) (states []string) {
	f.t.Helper()
	for _, id := range ids {
		job := f.job(id)
		states = append(states, fmt.Sprint(job.State, " ", job.Attempt))
	}
	return states
}

func TestBatchesAreFullAndInOrder(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(numbered(taskA, 25)...)
	require.Equal(t, slices.Collect(slices.Chunk(countTo(25), 10)), f.batchesRun(10))
}

func TestBatchTakesOneJobOfALane(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.addAll(taskA.With(1).Lane("x"), taskA.With(2).Lane("x"), taskA.With(1).Lane("y"), taskA.With(2).Lane("y"))
	require.Equal(t, [][]int{{1, 1}, {2, 2}}, f.batchesRun(10))
}

func TestBatchCountsEachJobAgainstALimit(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.limitTask("a", pgwork.Limit{Concurrency: 3, Rate: 7, Per: time.Hour})
	f.addAll(numbered(taskA, 20)...)
	require.Equal(t, [][]int{{0, 1, 2}, {3, 4, 5}, {6}}, f.batchesRun(10))
}

func TestBatchErrorFailsOnlyItsJobs(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := append(f.addAll(numbered(keptTask, 5)...), queryOne[int64](f, `select pgwork.add_job('kept', '"not a number"')`))
	f.drain(oneAtATime, keptTask.BatchHandler(10, func(_ context.Context, jobs []*pgwork.Job[int]) error {
		assert.Len(t, jobs, 5)
		for _, job := range jobs {
			job.Then(taskB.With(job.Payload))
		}
		return fmt.Errorf("wrapped: %w", pgwork.BatchError{
			ids[1]: errAttempt, ids[2]: pgwork.Permanent(errAttempt), ids[3]: pgwork.Snooze(time.Hour), ids[4]: nil,
		})
	}))
	require.Equal(t, []string{"succeeded 1", "scheduled 1", "dead 1", "scheduled 0", "succeeded 1", "scheduled 1"}, f.statesOf(ids))
	require.Equal(t, errAttempt.Error(), f.job(ids[1]).LastError)
	require.Equal(t, []int{0, 4}, f.payloadsRun(oneAtATime))
}

func TestBatchFailsWholeOnAnyOtherError(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for cause, end := range map[string]func() error{
		errAttempt.Error():    func() error { return errAttempt },
		"panic: in a batch":   func() error { panic("in a batch") },
		"not the id of a job": func() error { return pgwork.BatchError{-1: errAttempt} },
		"joined":              func() error { return errors.Join(pgwork.BatchError{}, errors.New("joined")) },
		"wrapped twice":       func() error { return fmt.Errorf("%w: %w", errors.New("wrapped twice"), pgwork.BatchError{}) },
		"deep": func() error {
			return fmt.Errorf("saving: %w", errors.Join(pgwork.BatchError{}, errors.Join(pgwork.BatchError{}, errors.New("deep"))))
		},
	} {
		ids := f.addAll(numbered(keptTask, 2)...)
		f.drain(oneAtATime, keptTask.BatchHandler(10, func(context.Context, []*pgwork.Job[int]) error { return end() }))
		require.Equal(t, []string{"scheduled 1", "scheduled 1"}, f.statesOf(ids))
		require.Contains(t, f.job(ids[1]).LastError, cause)
	}
}

func TestBatchErrorsThatAreJoinedAllCount(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := f.addAll(numbered(keptTask, 3)...)
	f.drain(oneAtATime, keptTask.BatchHandler(10, func(context.Context, []*pgwork.Job[int]) error {
		return errors.Join(pgwork.BatchError{ids[0]: errAttempt}, pgwork.BatchError{ids[0]: nil, ids[2]: errAttempt})
	}))
	require.Equal(t, []string{"scheduled 1", "succeeded 1", "scheduled 1"}, f.statesOf(ids))
}

func TestBatchJobThatCompletedSurvivesTheBatchsError(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := f.addAll(numbered(keptTask, 2)...)
	f.drain(oneAtATime, keptTask.BatchHandler(10, func(ctx context.Context, jobs []*pgwork.Job[int]) error {
		assert.NoError(t, jobs[0].SetResult("done"))
		assert.NoError(t, pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error { return jobs[0].Complete(ctx, tx) }))
		return errAttempt
	}))
	require.Equal(t, []string{"succeeded 1", "scheduled 1"}, f.statesOf(ids))
	require.JSONEq(t, `"done"`, string(f.job(ids[0]).Result))
}

func TestBatchMatesOfACanceledJobSpendNoAttempt(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	ids := f.addAll(numbered(keptTask, 3)...)
	f.drain(oneAtATime, keptTask.BatchHandler(10, func(ctx context.Context, jobs []*pgwork.Job[int]) error {
		if len(jobs) == 3 {
			assert.NoError(t, f.Cancel(f.ctx, f.pool, ids[0]))
			<-ctx.Done()
		}
		return ctx.Err()
	}))
	require.Equal(t, []string{"canceled 0", "succeeded 1", "succeeded 1"}, f.statesOf(ids))
}

func TestBatchSizeIsChecked(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for _, size := range []int{-1, 0, 5001} {
		handler := taskA.BatchHandler(size, func(context.Context, []*pgwork.Job[int]) error { return nil })
		require.ErrorIs(t, f.WorkUntilIdle(f.ctx, nil, handler), pgwork.ErrInvalid)
	}
}
