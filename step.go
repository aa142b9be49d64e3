package pgwork

import (
	"context"
	"encoding/json"
	"fmt"
	"time"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

// Step runs fn and stores its result under a name, or returns the result that an earlier attempt
// stored. Results travel as JSON and are removed with the job. A step that fails, or that a crash
// interrupts, runs again.
func Step[T, R any](ctx context.Context, job *Job[T], name string, fn func(context.Context) (R, error)) (R, error) {
	var result, zero R
	a := &job.attempt
	if err := checkName("step name", name); err != nil {
		return zero, err
	} else if a.runner == nil {
		return fn(ctx)
	}
	text, err := a.storedStep(ctx, name)
	if err != nil {
		return zero, err
	}
	if text == "" {
		if result, err = fn(ctx); err != nil {
			return result, err
		}
		if text, err = marshal("step's result", &result); err != nil {
			return zero, err
		}
		return result, a.storeStep(ctx, name, text)
	}
	if err := json.Unmarshal([]byte(text), &result); err != nil {
		return zero, &decodeError{fmt.Sprintf("the stored result of step %q", name), err}
	}
	return result, nil
}

func (a *attempt) storedStep(ctx context.Context, name string) (string, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.steps == nil {
		if err := retryThroughOutage(ctx, func(ctx context.Context) error {
			steps, err := a.runner.store.Steps(ctx, a.claimed.ID)
			if err == nil {
				a.steps = steps
			}
			return err
		}); err != nil {
			return "", err
		}
	}
	return a.steps[name], nil
}

func (a *attempt) storeStep(ctx context.Context, name, result string) error {
	var stored bool
	if err := retryThroughOutage(ctx, func(ctx context.Context) (err error) {
		stored, err = a.runner.store.StoreStep(ctx, a.claimed, name, result)
		return err
	}); err != nil {
		return err
	} else if !stored {
		return fmt.Errorf("job %d: %w", a.claimed.ID, ErrClaimLost)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	a.steps[name] = result
	return nil
}

// retryThroughOutage repeats a call until it is answered or ctx ends. It calls at least once, and never cuts
// a call short: a step that has run should be stored, even as the handler's time runs out.
func retryThroughOutage(ctx context.Context, call func(context.Context) error) error {
	for failures := 0; ; failures++ {
		bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		err := call(bounded)
		cancel()
		if err == nil || store.NeedsRepair(err) || store.Refused(err) {
			return err
		}
		if !engine.Sleep(ctx, engine.RetryDelay(failures)) {
			return fmt.Errorf("%w: %w", context.Cause(ctx), err)
		}
	}
}
