package admin

import (
	"context"
	"math"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/store"
)

// There are two ways through the job table. The primary key gives id order, but passes every job.
// The workers' indexes lead straight to a shelf, the jobs of one stored state and task, but in
// their own order. So jobs are gathered from the shelves and sorted, unless there are too many.

const (
	// spanJobs is how many jobs one statement of a whole scan looks at.
	spanJobs = 10_000
	// maxGathered is the most ids that a whole scan sorts in memory.
	maxGathered = 500_000
	// heldShelf stands for the jobs that workers hold, whatever their task.
	heldShelf = "held"
)

// position is a place on the shelves.
type position struct {
	State    string             `json:"s,omitempty"`
	Task     string             `json:"t,omitempty"`
	Priority int64              `json:"p,omitempty"`
	Group    string             `json:"g,omitempty"`
	DueAt    pgtype.Timestamptz `json:"d,omitzero"`
	ID       int64              `json:"i"`
}

// storedStates returns, sorted, where the filter's states are kept. A held job may already show as
// succeeded or canceled, and a scheduled one that has fallen due shows as ready.
func (f Filter) storedStates() []string {
	var stored []string
	for _, state := range States() {
		if state != pgwork.StateRunning && f.allows(state) || state == pgwork.StateScheduled && f.allows(pgwork.StateReady) {
			stored = append(stored, string(state))
		}
	}
	if f.allows(pgwork.StateRunning, pgwork.StateSucceeded, pgwork.StateCanceled) {
		stored = append(stored, heldShelf)
	}
	return sortedSet(stored)
}

// walk visits up to n jobs after a position, on the shelves where the filter's jobs may be.
func (s session) walk(ctx context.Context, f Filter, from position, n int, visit func(position)) (err error) {
	names := f.Tasks
	if names == nil {
		if names, err = column[string](ctx, s, statement("shelves"), nil); err != nil {
			return err
		}
	}
	names = sortedSet(names)
	var states, tasks []string
	add := func(state, task string) {
		if state > from.State || state == from.State && task >= from.Task {
			states, tasks = append(states, state), append(tasks, task)
		}
	}
	for _, state := range f.storedStates() {
		if state == heldShelf {
			add(state, "")
			continue
		}
		for _, task := range names {
			add(state, task)
		}
	}
	if len(states) == 0 || states[0] != from.State || tasks[0] != from.Task {
		from = position{Priority: math.MinInt32 - 1, DueAt: pgtype.Timestamptz{InfinityModifier: pgtype.NegativeInfinity, Valid: true}}
	}
	rows := s.query(ctx, statement("walk"), args{
		"states": states, "tasks": tasks, "only_due": !f.allows(pgwork.StateScheduled), "jobs": n,
		"priority": from.Priority, "group_name": from.Group, "due_at": from.DueAt, "id": from.ID,
	})
	var p position
	_, err = pgx.ForEachRow(rows, []any{&p.State, &p.Task, &p.Priority, &p.Group, &p.DueAt, &p.ID}, func() error {
		visit(p)
		return nil
	})
	return err
}

// gather returns, in order, ids that include all of the filter's. It returns nil if the filter has
// no index, or if that leads to more than limit jobs.
func (s session) gather(ctx context.Context, f Filter, limit int) ([]int64, error) {
	if f.IDs != nil {
		return sortedSet(f.IDs), nil
	} else if !f.indexed() {
		return nil, nil
	}
	ids := []int64{}
	err := s.walk(ctx, f, position{}, limit+1, func(p position) { ids = append(ids, p.ID) })
	if err != nil || len(ids) > limit {
		return nil, err
	}
	slices.Sort(ids)
	return ids, nil
}

// nextSpan returns the span after an id: of the gathered ids, or of the table if they are nil. The
// last one has no end.
func (s session) nextSpan(ctx context.Context, gathered []int64, after int64, jobs int) (span, error) {
	next := span{after: after, until: math.MaxInt64}
	if gathered != nil {
		start, found := slices.BinarySearch(gathered, after)
		if found {
			start++
		}
		if next.ids = gathered[start:]; len(next.ids) > jobs {
			next.ids, next.until = next.ids[:jobs], next.ids[jobs-1]
		}
		return next, nil
	}
	end, err := scalar[*int64](ctx, s, statement("span_end"), args{"after": after, "jobs": jobs})
	if end != nil {
		next.until = *end
	}
	return next, err
}

func selectMatching(columns string) string {
	return "select " + columns + " from (" + statement("matching") + ") j order by j.id limit @limit::integer"
}

// match returns, in order, the first ids in a span that the filter matches.
func (s session) match(ctx context.Context, f Filter, in span, limit int) ([]int64, error) {
	a := f.args(in)
	a["limit"] = limit
	return column[int64](ctx, s, selectMatching("j.id"), a)
}

// summaryColumns leaves out what may be large.
var summaryColumns = strings.NewReplacer(
	"j.payload", "null", "j.result", "null", "j.errors", "null::jsonb",
).Replace(store.InfoColumns)

// load returns, in order, those of the jobs that the filter matches.
func (s session) load(ctx context.Context, columns string, f Filter, ids []int64) ([]*pgwork.JobInfo, error) {
	return pgx.CollectRows(s.query(ctx, selectMatching(columns), f.args(spanOf(ids))), pgx.RowToAddrOfStructByPos[pgwork.JobInfo])
}

// scan passes fn the filter's ids in order, a few at a time and outside any transaction. It leaves
// out jobs enqueued after it began, so that it ends however fast they come.
func (c *Client) scan(ctx context.Context, f Filter, fn func(ids []int64) error) error {
	if err := f.check(); err != nil {
		return err
	}
	var gathered []int64
	last, err := read(ctx, c, func(s session) (_ int64, err error) {
		if gathered, err = s.gather(ctx, f, maxGathered); err != nil {
			return 0, err
		}
		return scalar[int64](ctx, s, statement("last_id"), nil)
	})
	for in := (span{}); err == nil && in.until < last; {
		var ids []int64
		ids, err = read(ctx, c, func(s session) (_ []int64, err error) {
			if in, err = s.nextSpan(ctx, gathered, in.until, spanJobs); err != nil {
				return nil, err
			}
			in.until = min(in.until, last)
			return s.match(ctx, f, in, math.MaxInt32)
		})
		if len(ids) > 0 {
			err = fn(ids)
		}
	}
	return err
}

// sortedSet returns a sorted copy without repeats, which is never nil.
func sortedSet[V int64 | string](values []V) []V {
	set := append([]V{}, values...)
	slices.Sort(set)
	return slices.Compact(set)
}
