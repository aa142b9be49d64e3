package admin

import (
	"context"
	"math"
	"slices"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork"
)

// There are two ways through the job table. The primary key gives id order, but passes every job.
// The workers' indexes lead straight to a range, the jobs of one stored state and task, but in
// their own order. So jobs are gathered from the ranges and sorted, unless there are too many.

const (
	// spanJobs is how many jobs one statement of a whole scan looks at.
	spanJobs = 10_000
	// maxGathered is the most ids that a whole scan sorts in memory.
	maxGathered = 500_000
	// claimedRange stands for the jobs that workers have claimed, whatever their task.
	claimedRange = "claimed"
)

// position is a place in the ranges.
type position struct {
	State    string             `json:"s,omitempty"`
	Task     string             `json:"t,omitempty"`
	Priority int64              `json:"p,omitempty"`
	Group    string             `json:"g,omitempty"`
	DueAt    pgtype.Timestamptz `json:"d,omitzero"`
	ID       int64              `json:"i"`
}

// walk visits up to n jobs after a position, in the ranges where the filter's jobs may be.
func (s session) walk(ctx context.Context, f Filter, from position, n int, visit func(position)) (err error) {
	names := f.Tasks
	if names == nil {
		if names, err = column[string](ctx, s, statement("ranges"), nil); err != nil {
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
	stored, err := records[struct {
		Name    string
		OnlyDue bool
	}](ctx, s, statement("stored_states"), f.args(span{}))
	if err != nil {
		return err
	}
	onlyDue := false
	for _, state := range stored {
		if state.Name == claimedRange {
			add(state.Name, "")
			continue
		}
		onlyDue = onlyDue || state.OnlyDue
		for _, task := range names {
			add(state.Name, task)
		}
	}
	if len(states) == 0 || states[0] != from.State || tasks[0] != from.Task {
		from = position{Priority: math.MinInt32 - 1, DueAt: pgtype.Timestamptz{InfinityModifier: pgtype.NegativeInfinity, Valid: true}}
	}
	rows := s.query(ctx, statement("walk"), args{
		"states": states, "tasks": tasks, "only_due": onlyDue, "jobs": n,
		"priority": from.Priority, "group_name": from.Group, "due_at": from.DueAt, "id": from.ID,
	})
	var p position // scanned by hand, as there may be half a million rows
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

// load returns, in order, those of the jobs that the filter matches.
func (s session) load(ctx context.Context, columns string, f Filter, ids []int64) ([]*pgwork.JobInfo, error) {
	return pgx.CollectRows(s.query(ctx, selectMatching(columns), f.args(spanOf(ids))), pgx.RowToAddrOfStructByNameLax[pgwork.JobInfo])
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
