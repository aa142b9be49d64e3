package pgwork

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

// State is where a job stands.
type State string

// The states of a job. The last three are final, unless someone retries the job.
const (
	// StateScheduled is waiting for its run time, or for a retry.
	StateScheduled State = "scheduled"
	// StateBlocked is waiting for its lane, its parents, or a running job with its key.
	StateBlocked State = "blocked"
	// StateReady is waiting for a worker, or for a limit to allow it.
	StateReady State = "ready"
	// StateRunning has been claimed by a worker.
	StateRunning State = "running"
	// StateSucceeded stays for its task's Keep, or by default for an hour if it has a result.
	StateSucceeded State = "succeeded"
	// StateDead is out of attempts, and stays until someone removes it.
	StateDead State = "dead"
	// StateCanceled stays until someone removes it.
	StateCanceled State = "canceled"
)

// JobInfo describes a job of any task.
type JobInfo struct {
	ID    int64  `json:"id"`
	Task  string `json:"task"`
	State State  `json:"state"`
	// Attempt counts the attempts spent, and the one under way: it is 1 on the first run.
	Attempt     int               `json:"attempt"`
	MaxAttempts int               `json:"max_attempts"`
	Priority    int               `json:"priority"`
	RunAt       time.Time         `json:"run_at"`
	LastError   string            `json:"last_error,omitempty"`
	Meta        map[string]string `json:"meta,omitempty"`
	RawPayload  json.RawMessage   `json:"payload"`
	Lane        string            `json:"lane,omitempty"`
	Group       string            `json:"group,omitempty"`
	Key         string            `json:"key,omitempty"`
	// Tick is the time that a [Schedule] made this job for.
	Tick time.Time `json:"tick,omitzero"`
	// Result is what [Job.SetResult] was given, once the job has succeeded.
	Result json.RawMessage `json:"result,omitempty"`
	// Parents counts the jobs given to [Spec.After] and [Spec.AfterFinished]. Once this job runs,
	// those that were neither dead nor canceled have succeeded.
	Parents         int `json:"parents,omitempty"`
	ParentsDead     int `json:"parents_dead,omitempty"`
	ParentsCanceled int `json:"parents_canceled,omitempty"`
	// Errors are the last ten, oldest first.
	Errors []AttemptError `json:"errors,omitempty"`
	// CreatedAt is when the job was enqueued, or when a key last replaced its payload.
	CreatedAt  time.Time `json:"created_at"`
	FinishedAt time.Time `json:"finished_at,omitzero"`
}

// UID is the job's idempotency key, of at most 36 digits and hyphens. It is the same on every attempt
// and after an operator's retry, and new when a key replaces the payload. Unlike the ID, it is never
// given to another job, even after a failover or a restore that loses recent commits.
func (j JobInfo) UID() string { return fmt.Sprintf("%d-%d", j.ID, j.CreatedAt.UnixMicro()) }

// AttemptError is how one attempt failed.
type AttemptError struct {
	Attempt int       `json:"attempt"`
	At      time.Time `json:"at"`
	Error   string    `json:"error"`
}

// Job is one run of a job, as its handler sees it. Its methods are safe for concurrent use, until
// the handler returns.
type Job[T any] struct {
	JobInfo
	Payload T
	attempt attempt
}

// attempt is what a run gathers for its outcome.
type attempt struct {
	runner      *runner // nil in a Job that a test has built by hand
	claimed     *engine.Job
	maxAttempts int

	mu        sync.Mutex // guards the rest
	result    string
	then      []Spec
	completed bool
	// sent is how many of then went into Complete's transaction.
	sent  int
	steps map[string]string // nil until the first Step
}

// Then enqueues jobs if and only if this job succeeds, in the transaction that says so. Call it
// before [Job.Complete]. A Spec that is invalid fails the attempt.
func (j *Job[T]) Then(jobs ...Spec) {
	j.attempt.mu.Lock()
	defer j.attempt.mu.Unlock()
	j.attempt.then = append(j.attempt.then, jobs...)
}

// SetResult stores v, as JSON of at most 16 MiB, if the job succeeds. [Queue.Get] and [Queue.Wait]
// return it for the task's Keep, or for an hour if that is 0. Call it before [Job.Complete].
func (j *Job[T]) SetResult(v any) error {
	result, err := marshal("result", v)
	if err != nil {
		return err
	}
	j.attempt.mu.Lock()
	defer j.attempt.mu.Unlock()
	j.attempt.result = result
	return nil
}

// Complete makes the job succeed if and only if tx commits, whatever the handler then returns, so
// that the writes in tx happen exactly once. It returns [ErrClaimLost] if the job is no longer this
// run's; roll back then. Call it just before the commit: from here on, PostgreSQL ends tx if it
// stands idle for longer than the lease.
//
// A tx that is no transaction, such as a pool in any wrapping, is an [ErrInvalid] and changes nothing.
func (j *Job[T]) Complete(ctx context.Context, tx DB) error {
	a := &j.attempt
	if err := checkDB(tx); err != nil {
		return err
	} else if a.runner == nil {
		return invalid("Complete needs a job that a worker is running")
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	q := a.runner.queue
	then, err := q.prepare(ctx, a.then)
	if err != nil {
		return err
	}
	ours, err := q.client.Complete(ctx, tx, a.claimed, engine.Report{Result: a.result, Then: then}, a.runner.store.Lease)
	if errors.Is(err, store.ErrNoTransaction) {
		return invalid("Complete needs a transaction, and what it was given commits each statement by itself")
	} else if cause := context.Cause(ctx); err == nil && !ours || err != nil && errors.Is(cause, ErrClaimLost) {
		return fmt.Errorf("job %d: %w", j.ID, ErrClaimLost)
	} else if err != nil {
		return err
	}
	a.completed, a.sent = true, len(a.then)
	return nil
}
