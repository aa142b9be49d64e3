package admin

import (
	"context"
	"fmt"
	"slices"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/bounds"
	"github.com/pgwork/pgwork/internal/store"
)

// WithProgress returns a client whose Count, Retry, Cancel and Delete call fn after each batch, with
// the number of jobs counted or changed so far.
func (c *Client) WithProgress(fn func(jobs int64)) *Client {
	reporting := *c
	reporting.progress = fn
	return &reporting
}

// Retry runs the filter's dead, canceled and backing-off jobs now, with fresh attempts, and returns
// how many. It passes over other jobs, and over one whose key or work has gone to another job. A
// finished job rejoins its lane at the back.
//
// Retry, Cancel and Delete refuse a Filter with no condition. They commit a batch at a time, so what
// they count stays changed even if they return an error. A job is changed only if it still matches
// the filter at that moment.
func (c *Client) Retry(ctx context.Context, f Filter) (int64, error) {
	b := bulk{c: c, filter: f, function: retryJobs}
	err := b.run(ctx, pgwork.StateScheduled, pgwork.StateDead, pgwork.StateCanceled)
	return b.changed, err
}

// Cancel cancels the filter's unfinished jobs, as [pgwork.Queue.Cancel] does, and returns how many.
// See [Client.Retry] for how it proceeds.
func (c *Client) Cancel(ctx context.Context, f Filter) (int64, error) {
	b := bulk{c: c, filter: f, function: "cancel_jobs"}
	err := b.run(ctx, pgwork.StateScheduled, pgwork.StateBlocked, pgwork.StateReady, pgwork.StateRunning)
	return b.changed, err
}

// Delete removes the filter's jobs, and returns how many. A running job's handler is canceled. See
// [Client.Retry] for how it proceeds.
//
// A parent that is gone counts as succeeded, so one that hasn't is kept while a job waits for it.
// Delete then removes the rest, and returns a [pgwork.ErrConflict] that names such parents.
func (c *Client) Delete(ctx context.Context, f Filter) (int64, error) {
	b := bulk{c: c, filter: f, function: deleteJobs}
	if err := b.run(ctx); err != nil {
		return b.changed, err
	}
	// Their children may have gone since. Newest first, each round frees the generation before.
	slices.Reverse(b.kept)
	var kept []int64
	for ids := range slices.Chunk(b.kept, 50) {
		for before := int64(-1); len(ids) > 0 && before < b.changed; {
			var err error
			before = b.changed
			if ids, err = b.apply(ctx, ids); err != nil {
				return b.changed, err
			}
		}
		kept = append(kept, ids...)
	}
	return b.changed, keptError(sortedSet(kept))
}

func keptError(ids []int64) error {
	const cure = "first cancel or delete the waiting jobs, or see the parent succeed"
	switch len(ids) {
	case 0:
		return nil
	case 1:
		return fmt.Errorf("%w: job %d was not deleted, because another job waits for it: %s", pgwork.ErrConflict, ids[0], cure)
	}
	return fmt.Errorf("%w: %d jobs were not deleted, because other jobs wait for them (among them %v): %s",
		pgwork.ErrConflict, len(ids), ids[:min(len(ids), 10)], cure)
}

const (
	retryJobs    = "retry_jobs"
	deleteJobs   = "delete_jobs"
	codeDeadlock = "40P01"
)

// bulk applies one of the schema's functions to a filter's jobs.
type bulk struct {
	c        *Client
	filter   Filter
	function string
	changed  int64
	// kept are the jobs that delete_jobs passed over.
	kept []int64
}

// run locks only jobs in the given states, if there are any.
func (b *bulk) run(ctx context.Context, states ...pgwork.State) error {
	if b.filter.IsZero() {
		return invalid("the filter has no condition, so it would change every job")
	} else if err := b.filter.check(); err != nil {
		return err
	}
	if states != nil {
		b.filter = b.filter.within(states)
	}
	return b.c.scan(ctx, b.filter, func(ids []int64) error {
		for batch := range slices.Chunk(ids, batchJobs) {
			kept, err := b.apply(ctx, batch)
			if err != nil {
				return err
			}
			b.kept = append(b.kept, kept...)
		}
		return nil
	})
}

// locks names the functions that lock what the change needs, in the schema's lock order.
func (b *bulk) locks() []string {
	if b.function == retryJobs {
		return []string{"lock_keys_of", "lock_jobs"}
	}
	return []string{"lock_jobs"}
}

// apply locks a batch, and changes the jobs that match the filter under that lock.
func (b *bulk) apply(ctx context.Context, ids []int64) (kept []int64, err error) {
	changed, err := write(ctx, b.c, func(s session) (int, error) {
		for _, lock := range b.locks() {
			if _, err := scalar[bool](ctx, s, `select true from pgwork.`+lock+`(@ids::bigint[])`, args{"ids": ids}); err != nil {
				return 0, err
			}
		}
		matches, err := s.match(ctx, b.filter, spanOf(ids), len(ids))
		if err != nil || len(matches) == 0 {
			return 0, err
		}
		changed, err := scalar[int](ctx, s, `select pgwork.`+b.function+`(@ids::bigint[])`, args{"ids": matches})
		if err == nil && b.function == deleteJobs && changed < len(matches) {
			kept, err = s.match(ctx, Filter{}, spanOf(matches), len(matches))
		}
		return changed, err
	})
	if store.HasCode(err, codeDeadlock) {
		return b.apply(ctx, ids)
	} else if err != nil {
		return nil, err
	}
	b.changed += int64(changed)
	b.c.progress(b.changed)
	return kept, nil
}

// Pause keeps workers from starting a task's jobs until [Client.Resume]. Running jobs finish, and new
// ones can still be enqueued. The task need not have any jobs yet.
func (c *Client) Pause(ctx context.Context, task string) error { return c.setPaused(ctx, task, true) }

// Resume ends a pause. For a task that isn't paused it does nothing.
func (c *Client) Resume(ctx context.Context, task string) error { return c.setPaused(ctx, task, false) }

func (c *Client) setPaused(ctx context.Context, task string, paused bool) error {
	if task == "" || len(task) > bounds.MaxNameBytes {
		return invalid("a task's name is 1 to %d bytes long", bounds.MaxNameBytes)
	} else if err := checkText(task); err != nil {
		return err
	}
	_, err := write(ctx, c, func(s session) (bool, error) {
		return scalar[bool](ctx, s, `select true from pgwork.set_paused(@task::text, @paused::boolean)`,
			args{"task": task, "paused": paused})
	})
	return err
}
