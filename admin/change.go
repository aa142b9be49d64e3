package admin

import (
	"context"
	"fmt"
	"math"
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
//
// A job may finish before Cancel reaches it, and enqueue another. So Cancel and Delete go on to the
// matching jobs that are enqueued meanwhile, by anyone, until none has slipped away. If producers
// outpace them, they stop after 200 more batches.
func (c *Client) Cancel(ctx context.Context, f Filter) (int64, error) {
	b := bulk{c: c, filter: f, function: "cancel_jobs"}
	err := b.run(ctx, unfinishedStates...)
	return b.changed, err
}

// Delete removes the filter's jobs, and returns how many. A running job's handler is canceled. See
// [Client.Retry] and [Client.Cancel] for how it proceeds.
//
// A parent that is gone counts as succeeded, so one that hasn't is kept while a job waits for it.
// Delete then removes the rest, and returns a [pgwork.ErrConflict] that names such parents.
func (c *Client) Delete(ctx context.Context, f Filter) (int64, error) {
	b := bulk{c: c, filter: f, function: deleteJobs}
	if err := b.run(ctx); err != nil {
		return b.changed, err
	}
	// Their children may have gone since. Newest first, each round frees the generation before.
	b.kept = sortedSet(b.kept)
	slices.Reverse(b.kept)
	var kept []int64
	for ids := range slices.Chunk(b.kept, 50) {
		for before := int64(-1); len(ids) > 0 && before < b.changed; {
			var err error
			before = b.changed
			if ids, err = b.apply(ctx, b.locking(ctx, ids)); err != nil {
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
	// maxLateBatches bounds the work on jobs that are enqueued during a change.
	maxLateBatches = 200
)

var unfinishedStates = []pgwork.State{pgwork.StateScheduled, pgwork.StateBlocked, pgwork.StateReady, pgwork.StateRunning}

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
	if b.function == retryJobs || b.filter.IDs != nil || !b.filter.allows(unfinishedStates...) {
		return b.changeExisting(ctx)
	}
	last, err := read(ctx, b.c, func(s session) (int64, error) { return scalar[int64](ctx, s, statement("last_id"), nil) })
	if err != nil {
		return err
	} else if err := b.awaitEndings(ctx); err != nil {
		return err
	} else if err := b.changeExisting(ctx); err != nil {
		return err
	}
	return b.changeLate(ctx, last)
}

// awaitEndings waits for the transactions that are ending the filter's running jobs. The jobs that
// those enqueue already have their ids, and so would be neither existing nor late.
func (b *bulk) awaitEndings(ctx context.Context) error {
	return b.c.scan(ctx, b.filter.within([]pgwork.State{pgwork.StateRunning}), func(ids []int64) error {
		for {
			if _, err := write(ctx, b.c, b.locking(ctx, ids)); !store.HasCode(err, codeDeadlock) {
				return err
			}
		}
	})
}

func (b *bulk) changeExisting(ctx context.Context) error {
	return b.c.scan(ctx, b.filter, func(ids []int64) error {
		for batch := range slices.Chunk(ids, batchJobs) {
			kept, err := b.apply(ctx, b.locking(ctx, batch))
			if err != nil {
				return err
			}
			b.kept = append(b.kept, kept...)
		}
		return nil
	})
}

// changeLate changes the jobs after an id, up to the moving end of the table. What a job enqueues has
// a higher id, so it goes back to any job that finished by itself between being seen and being locked.
func (b *bulk) changeLate(ctx context.Context, after int64) error {
	for batches := 0; after < math.MaxInt64 && batches < maxLateBatches; {
		var next int64
		kept, err := b.apply(ctx, func(s session) (ids []int64, err error) {
			if ids, next, err = s.lockLate(ctx, b.filter, after); len(ids) > 0 {
				batches++
			}
			return ids, err
		})
		if err != nil {
			return err
		}
		b.kept, after = append(b.kept, kept...), next
	}
	return nil
}

// lockLate locks a batch of the filter's jobs after an id, and says after which id to go on. One
// statement finds and locks them, since a short job would be gone within a round trip.
func (s session) lockLate(ctx context.Context, f Filter, after int64) (ids []int64, next int64, err error) {
	in, err := s.nextSpan(ctx, nil, after, spanJobs)
	if err != nil {
		return nil, 0, err
	}
	a := f.args(in)
	a["limit"] = batchJobs
	seen, err := record[struct{ IDs, Unfinished []int64 }](ctx, s, `
		select m.* from (
			select array_agg(j.id order by j.id) as ids,
			       array_agg(j.id) filter (where j.state not in ('succeeded', 'dead', 'canceled')) as unfinished
			from (`+selectMatching("j.id, j.state")+`) j
		) m, pgwork.lock_jobs(m.ids)`, a)
	if err != nil {
		return nil, 0, err
	} else if len(seen.IDs) == batchJobs {
		in.until = seen.IDs[batchJobs-1]
	}
	next, err = scalar[int64](ctx, s, `
		select coalesce(min(u.id), @until::bigint) from unnest(@ids::bigint[]) u (id)
		where u.id not in (select unnest(pgwork.unfinished(@ids::bigint[])))`, args{"ids": seen.Unfinished, "until": in.until})
	return seen.IDs, next, err
}

// A locker locks a batch of jobs, and returns their ids.
type locker func(session) ([]int64, error)

// locking locks what a change of these jobs needs, in the schema's lock order.
func (b *bulk) locking(ctx context.Context, ids []int64) locker {
	locks := []string{"lock_jobs"}
	if b.function == retryJobs {
		locks = []string{"lock_keys_of", "lock_jobs"}
	}
	return func(s session) ([]int64, error) {
		for _, lock := range locks {
			if _, err := scalar[bool](ctx, s, `select true from pgwork.`+lock+`(@ids::bigint[])`, args{"ids": ids}); err != nil {
				return nil, err
			}
		}
		return ids, nil
	}
}

// apply locks a batch, and changes the jobs that match the filter under that lock.
func (b *bulk) apply(ctx context.Context, lock locker) (kept []int64, err error) {
	var ids []int64
	changed, err := write(ctx, b.c, func(s session) (_ int, err error) {
		if ids, err = lock(s); err != nil || len(ids) == 0 {
			return 0, err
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
		return b.apply(ctx, lock)
	} else if err != nil || len(ids) == 0 {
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
