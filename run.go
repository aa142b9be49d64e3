package pgwork

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"time"

	"github.com/pgwork/pgwork/internal/batch"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

// runner turns one task's claimed jobs into calls of its handler, and those into outcomes.
type runner struct {
	Handler
	queue *Queue
	store *store.Worker
}

var (
	errGoexit     = errors.New("the handler called runtime.Goexit")
	errRolledBack = errors.New("the transaction given to Complete did not commit")
)

func runOne[T any](ctx context.Context, r *runner, claimed *engine.Job, fn func(context.Context, *Job[T]) error) {
	job := newJob[T](r, claimed)
	err, inner := errGoexit, ctx
	defer func() { job.attempt.conclude(inner, err) }()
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
			job.attempt.conclude(inner, failure)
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
	info.ID, info.Task, info.State, info.Priority, info.Group = c.ID, c.Task, StateRunning, int(c.Priority), c.Group
	info.Attempt, info.MaxAttempts = c.Attempt(), r.maxAttemptsOf(c)
	info.RunAt, info.CreatedAt, info.RawPayload = c.RunAt, c.CreatedAt, c.Payload
	if d := c.Details; d != nil {
		info.Meta, info.Lane, info.Key, info.Tick = d.Meta, d.Lane, d.Key, d.Tick
		info.Parents, info.ParentsDead, info.ParentsCanceled = d.Parents, d.ParentsDead, d.ParentsCanceled
		for _, e := range d.Errors {
			info.Errors, info.LastError = append(info.Errors, AttemptError(e)), e.Error
		}
	}
	return job
}

func (r *runner) maxAttemptsOf(c *engine.Job) int {
	if c.Details == nil {
		return r.maxAttempts
	}
	return cmp.Or(c.Details.MaxAttempts, r.maxAttempts)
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

// conclude sets the claimed job's outcome from what its handler did and returned.
func (a *attempt) conclude(ctx context.Context, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	o := &a.claimed.Outcome
	*o = engine.Outcome{Ending: engine.Succeeded, Keep: a.runner.keep, Completed: a.completed}
	if err == nil && !a.completed && a.result == "" && a.then == nil {
		return
	}

	o.Report = &engine.Report{}
	if err == nil || a.completed {
		then, thenErr := a.runner.queue.prepare(context.WithoutCancel(ctx), a.then[a.sent:])
		o.Report.Result, o.Report.Then = a.result, then
		if err == nil && thenErr != nil {
			err = fmt.Errorf("a job given to Then: %w", thenErr)
		} else if err == nil && a.completed {
			err = errRolledBack // if it did commit, the store knows better
		}
	}
	if err != nil {
		if broken := a.fail(err, a.runner.backoff); broken != nil {
			_ = a.fail(broken, defaultBackoff) // neither of these can panic
		}
	}
}

// fail calls the application's error and backoff, and returns their panic.
func (a *attempt) fail(err error, backoff func(int) time.Duration) (panicked error) {
	defer recoverTo(&panicked)
	c, o := a.claimed, &a.claimed.Outcome
	if snooze, ok := errors.AsType[*SnoozeError](err); ok {
		o.Ending, o.Delay = engine.Snoozed, max(snooze.Delay, 0)
		if snooze.Group && c.Group != "" {
			o.Ending = engine.GroupSnoozed
		}
		return nil
	}
	o.Report.Error = cmp.Or(storable(err.Error()), "an error with no text")
	o.Report.Logged = o.Report.Error
	if decode, ok := errors.AsType[*decodeError](err); ok {
		o.Report.Logged = decode.what + " doesn't decode; see the job's last error"
	}
	if _, permanent := errors.AsType[*PermanentError](err); permanent || c.Attempt() >= a.runner.maxAttemptsOf(c) {
		o.Ending = engine.Dead
	} else {
		o.Ending, o.Delay = engine.Failed, max(backoff(c.Attempt()), 0)
	}
	return nil
}
