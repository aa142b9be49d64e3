package pgwork

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

// Step runs fn and stores its result under a name, unless an earlier attempt has. Either way it returns
// the stored result, decoded from JSON, so that every attempt sees the same value. Results are removed
// with the job. A step that fails, or that a crash interrupts, runs again.
func Step[T, R any](ctx context.Context, job *Job[T], name string, fn func(context.Context) (R, error)) (R, error) {
	var zero R
	if err := checkName("step name", name); err != nil {
		return zero, err
	}
	text, err := job.attempt.storedStep(ctx, name)
	if err != nil {
		return zero, err
	}
	if text == "" {
		fresh, err := fn(ctx)
		if err != nil {
			return fresh, err
		}
		if text, err = marshal("step's result", &fresh); err != nil {
			return zero, err
		}
		if text, err = job.attempt.storeStep(ctx, name, text); err != nil {
			return zero, err
		}
	}
	var stored R
	if err := json.Unmarshal([]byte(text), &stored); err != nil {
		return zero, &decodeError{fmt.Sprintf("the stored result of step %q", name), err}
	}
	return stored, nil
}

// storedStep returns a step's result, or "" if it has none.
func (a *attempt) storedStep(ctx context.Context, name string) (string, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.steps == nil && a.runner != nil {
		if err := retryThroughOutage(ctx, func(ctx context.Context) (err error) {
			a.steps, err = a.runner.steps.Earlier(ctx, a.claimed)
			return err
		}); err != nil {
			return "", fmt.Errorf("reading the steps of job %d: %w", a.claimed.ID, err)
		}
	}
	return a.steps[name], nil
}

// storeStep returns the result that stands under the name: this one, unless another came first.
func (a *attempt) storeStep(ctx context.Context, name, result string) (stored string, err error) {
	if a.runner == nil {
		return result, nil
	}
	if err := retryThroughOutage(ctx, func(ctx context.Context) (err error) {
		stored, err = a.runner.steps.Write(ctx, engine.Step{Job: a.claimed, Name: name, Result: result})
		return err
	}); err != nil {
		return "", fmt.Errorf("storing step %q of job %d: %w", name, a.claimed.ID, err)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.steps[name] = stored
	return stored, nil
}

// retryThroughOutage repeats a call until it is answered or ctx ends. It calls at least once, and never cuts
// a call short: a step that has run should be stored, even as the handler's time runs out.
func retryThroughOutage(ctx context.Context, call func(context.Context) error) error {
	for failures := 0; ; failures++ {
		err := call(context.WithoutCancel(ctx))
		if err == nil || errors.Is(err, ErrClaimLost) || store.NeedsRepair(err) || store.Refused(err) {
			return err
		}
		if !engine.Sleep(ctx, engine.RetryDelay(failures)) {
			return fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}
