package engine

import (
	"context"
	"errors"
	"slices"
	"sync"
)

// maxStepBytes bounds a call that stores steps. A larger step goes alone.
const maxStepBytes = 1 << 20

// StepStore is the part of the database that keeps the results of steps, which are JSON.
type StepStore interface {
	// JobsWithSteps returns those of a lease's jobs that have any. It fails if the lease is gone.
	JobsWithSteps(ctx context.Context, lease int64) ([]int64, error)
	// ReadSteps returns a job's results by name, or [ErrClaimLost].
	ReadSteps(ctx context.Context, job *Job) (map[string]string, error)
	// StoreSteps reports which steps it stored. It passes over one whose job is lost, or whose name
	// already has a result.
	StoreSteps(ctx context.Context, steps []Step) (stored []bool, err error)
}

// Step is the result of one of a job's steps.
type Step struct {
	Job          *Job
	Name, Result string
}

// Steps reads and stores steps for all of a worker's handlers. It makes one try: whether to make
// another is for each handler's context to say.
type Steps struct {
	Store StepStore

	mu      sync.Mutex // guards the rest
	queued  []*stepWrite
	writing bool // a goroutine is storing what is queued
}

// stepWrite is a call of [Steps.Write]. The answer is set before done is closed.
type stepWrite struct {
	Step
	stored bool
	err    error
	done   chan struct{}
}

// leaseSteps says which of a lease's jobs had steps when they were claimed.
type leaseSteps struct {
	ask sync.Once
	of  map[int64]bool // nil if that isn't known
}

// Earlier returns what a job's earlier runs stored. Most jobs have had none, which one call shows for
// a whole claim. Attempts can't show it, since a snooze, a crash and a retry all leave them at 0.
func (s *Steps) Earlier(ctx context.Context, job *Job) (map[string]string, error) {
	known := &job.lease.steps
	known.ask.Do(func() {
		if ids, err := s.Store.JobsWithSteps(ctx, job.Lease); err == nil {
			known.of = setOf(ids)
		}
	})
	if known.of != nil && !known.of[job.ID] {
		return map[string]string{}, nil
	}
	return s.Store.ReadSteps(ctx, job)
}

// Write stores a step together with those of other handlers, and returns the result that stands under
// its name: an earlier one, if there is one. It waits for the answer even if ctx ends, so that no step
// is stored after its job's outcome.
func (s *Steps) Write(ctx context.Context, step Step) (string, error) {
	w := &stepWrite{Step: step, done: make(chan struct{})}
	s.mu.Lock()
	if s.queued = append(s.queued, w); !s.writing {
		s.writing = true
		go s.writeQueued(context.WithoutCancel(ctx))
	}
	s.mu.Unlock()
	if <-w.done; w.err != nil || w.stored {
		return step.Result, w.err
	}
	results, err := s.Store.ReadSteps(ctx, step.Job)
	if err == nil && results[step.Name] == "" {
		return "", ErrClaimLost
	}
	return results[step.Name], err
}

// writeQueued makes one call at a time, with all that has gathered during the last.
func (s *Steps) writeQueued(ctx context.Context) {
	for batch := s.next(nil); len(batch) > 0; {
		batch = s.next(s.write(ctx, batch))
	}
}

// next returns the next batch, and ends the writing if there is none. If the last one failed, so does
// all that is queued: a handler whose time is over shouldn't wait for each batch to meet the outage.
func (s *Steps) next(failure error) (batch []*stepWrite) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if failure != nil {
		answer(s.queued, nil, failure)
		s.queued = nil
	}
	batch, s.queued = cut(s.queued, maxStepBytes, func(w *stepWrite) int { return rowBytes + len(w.Name) + len(w.Result) })
	s.writing = len(batch) > 0
	return batch
}

// write answers a batch, and returns any failure but a refusal. If the database won't take the batch,
// it tries each half, to single out the cause.
func (s *Steps) write(ctx context.Context, batch []*stepWrite) error {
	steps := make([]Step, len(batch))
	for i, w := range batch {
		steps[i] = w.Step
	}
	stored, err := s.Store.StoreSteps(ctx, steps)
	refused := errors.Is(err, ErrRefused)
	if refused && len(batch) > 1 {
		return errors.Join(s.write(ctx, batch[:len(batch)/2]), s.write(ctx, batch[len(batch)/2:]))
	}
	if answer(batch, stored, err); refused {
		return nil
	}
	return err
}

func answer(batch []*stepWrite, stored []bool, err error) {
	for i, w := range batch {
		w.stored, w.err = err == nil && stored[i], err
		close(w.done)
	}
}

// cut splits off the first items whose sizes add up to at most limit, or else the first alone.
func cut[T any](items []T, limit int, size func(T) int) (first, rest []T) {
	for n, item := range items {
		if limit -= size(item); limit < 0 && n > 0 {
			return items[:n:n], slices.Clone(items[n:]) // a copy, so that the first can be freed
		}
	}
	return items, nil
}
