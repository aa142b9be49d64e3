package pgwork

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"

	"github.com/pgwork/pgwork/internal/batch"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

// runner turns one task's claimed jobs into calls of its handler, and those into outcomes.
type runner struct {
	Handler
	queue *Queue
	store *store.Worker
	steps *engine.Steps
}

var errGoexit = errors.New("the handler called runtime.Goexit")

func runOne[T any](ctx context.Context, r *runner, claimed *engine.Job, fn func(context.Context, *Job[T]) error) {
	job := newJob[T](r, claimed)
	err, inner := errGoexit, ctx
	defer func() { job.attempt.conclude(ctx, inner, err) }()
	call := func(ctx context.Context) (err error) {
		defer recoverTo(&err)
		inner = ctx
		if err := job.decode(); err != nil {
			return err
		}
		return fn(ctx, job)
	}
	if len(r.queue.middleware) == 0 {
		err = call(ctx)
	} else {
		err = r.queue.wrapRun(ctx, []*JobInfo{&job.JobInfo}, call)
	}
}

func runBatch[T any](ctx context.Context, r *runner, claimed []*engine.Job, fn func(context.Context, []*Job[T]) error) {
	jobs, infos := make([]*Job[T], len(claimed)), make([]*JobInfo, len(claimed))
	ids := make([]int64, len(claimed))
	for i, c := range claimed {
		jobs[i] = newJob[T](r, c)
		infos[i], ids[i] = &jobs[i].JobInfo, c.ID
	}
	err, inner, undecoded := errGoexit, ctx, BatchError{}
	defer func() {
		each, whole := splitBatchError(err, ids)
		for i, job := range jobs {
			failure := undecoded[ids[i]]
			if failure == nil {
				failure = each[ids[i]]
			}
			if failure == nil {
				failure = whole
			}
			job.attempt.conclude(ctx, inner, failure)
		}
	}()
	err = r.queue.wrapRun(ctx, infos, func(ctx context.Context) (err error) {
		defer recoverTo(&err)
		inner = ctx
		decoded := slices.DeleteFunc(slices.Clone(jobs), func(job *Job[T]) bool {
			err := job.decode()
			if err != nil {
				undecoded[job.ID] = err
			}
			return err != nil
		})
		if len(decoded) == 0 {
			return undecoded
		}
		return fn(ctx, decoded)
	})
}

// splitBatchError fails the whole batch if one of the application's Unwrap methods panics.
func splitBatchError(err error, ids []int64) (each map[int64]error, whole error) {
	defer recoverTo(&whole)
	return batch.Split[BatchError](err, ids)
}

func newJob[T any](r *runner, c *engine.Job) *Job[T] {
	job := &Job[T]{attempt: attempt{runner: r, claimed: c}}
	info := &job.JobInfo
	if c.Details != nil {
		_ = json.Unmarshal(c.Details, info) // the schema built it from typed columns
	}
	info.ID, info.Task, info.State, info.Priority, info.Group, info.Lane = c.ID, c.Task, StateRunning, int(c.Priority), c.Group, c.Lane
	info.Attempt, info.RunAt, info.CreatedAt, info.RawPayload = c.Attempt, c.RunAt, c.CreatedAt, c.Payload
	if info.MaxAttempts == 0 {
		info.MaxAttempts = r.maxAttempts
	}
	if len(info.Errors) > 0 {
		info.LastError = info.Errors[len(info.Errors)-1].Error
	}
	job.attempt.maxAttempts = info.MaxAttempts
	return job
}

func (j *Job[T]) decode() (err error) {
	defer recoverTo(&err)
	if err := json.Unmarshal(j.RawPayload, &j.Payload); err != nil {
		return &decodeError{"the payload", err}
	}
	return nil
}

// decodeError may quote what it couldn't decode, so its cause stays out of the log.
type decodeError struct {
	what  string
	cause error
}

func (e *decodeError) Error() string { return e.what + " doesn't decode: " + e.cause.Error() }
func (e *decodeError) Unwrap() error { return e.cause }

func recoverTo(err *error) {
	if v := recover(); v != nil {
		*err = fmt.Errorf("panic: %.4096s\n\n%s", fmt.Sprint(v), debug.Stack())
	}
}
