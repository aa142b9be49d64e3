package pgwork

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/pgwork/pgwork/internal/engine"
)

var errRolledBack = errors.New("the transaction given to Complete did not commit")

// conclude reports what a handler did and returned, as the claimed job's outcome. What becomes of
// the job is for the schema's job_ending to say. "run" is the engine's context, and "inner" the handler's.
func (a *attempt) conclude(run, inner context.Context, err error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	o := &a.claimed.Outcome
	*o = engine.Outcome{Kind: engine.Succeeded, Completed: a.completed}
	if err == nil && !a.completed && a.result == "" && a.then == nil {
		return
	}

	o.Report = &engine.Report{}
	if err == nil || a.completed {
		then, thenErr := a.runner.queue.prepare(context.WithoutCancel(inner), a.then[a.sent:])
		o.Report.Result, o.Report.Then = a.result, then
		if err == nil && thenErr != nil {
			err = fmt.Errorf("a job given to Then: %w", thenErr)
		} else if err == nil && a.completed {
			err = errRolledBack // if it did commit, its verdict overrules this
		}
	}
	if err != nil {
		if panicked := a.reportError(run, err, a.runner.backoff); panicked != nil {
			_ = a.reportError(run, panicked, defaultBackoff) // neither of these can panic
		}
	}
}

// reportError calls the application's error and backoff, and returns their panic.
func (a *attempt) reportError(run context.Context, err error, backoff func(int) time.Duration) (panicked error) {
	defer recoverTo(&panicked)
	c, o := a.claimed, &a.claimed.Outcome
	if snooze, ok := errors.AsType[*SnoozeError](err); ok {
		o.Kind, o.Delay = engine.Snoozed, max(snooze.Delay, 0)
		if snooze.Group && c.Group != "" {
			o.Kind = engine.GroupSnoozed
		}
		return nil
	}
	o.Report.Error = cmp.Or(storable(err.Error()), "an error with no text")
	o.Report.Logged = o.Report.Error
	if decode, ok := errors.AsType[*decodeError](err); ok {
		o.Report.Logged = decode.what + " doesn't decode; see the job's last error"
	}
	switch _, permanent := errors.AsType[*PermanentError](err); {
	case engine.WasInterrupted(run):
		o.Kind = engine.Interrupted
	case permanent:
		o.Kind = engine.FailedPermanently
	default:
		if o.Kind = engine.Failed; c.Attempt < a.maxAttempts { // a Backoff isn't asked about the last attempt
			o.Delay = max(backoff(c.Attempt), 0)
		}
	}
	return nil
}
