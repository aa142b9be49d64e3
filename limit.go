package pgwork

import (
	"cmp"
	"context"
	"math"
	"time"
)

// Limit bounds a task or a group over all workers. A zero field is no limit, and the zero Limit
// removes the rule. Jobs that a limit holds back stay ready and spend no attempt.
type Limit struct {
	// Concurrency is how many jobs may run at once.
	Concurrency int
	// Rate is how many jobs may be claimed in any window of Per, which is at least a millisecond.
	Rate int
	Per  time.Duration
}

// LimitTask sets the limit of a task. Running workers obey it as soon as db commits.
func (q *Queue) LimitTask(ctx context.Context, db DB, task string, l Limit) error {
	return q.setLimit(ctx, db, "task", task, l)
}

// LimitGroup sets the limit of a group, whatever its jobs' tasks. A name that ends in * limits each
// group that starts with the rest of it, apart. A group's own rule wins, then the longest pattern.
func (q *Queue) LimitGroup(ctx context.Context, db DB, name string, l Limit) error {
	return q.setLimit(ctx, db, "group", name, l)
}

func (q *Queue) setLimit(ctx context.Context, db DB, scope, name string, l Limit) error {
	if err := cmp.Or(checkDB(db), checkName(scope+" name", name), l.check()); err != nil {
		return err
	}
	return q.client.SetLimit(ctx, db, scope, name, l.Concurrency, l.Rate, l.Per)
}

func (l Limit) check() error {
	switch {
	case l.Concurrency < 0 || l.Rate < 0 || l.Per < 0:
		return invalid("a limit can't be negative")
	case max(l.Concurrency, l.Rate) > math.MaxInt32:
		return invalid("a limit can't be over %d", math.MaxInt32)
	case l.Rate > 0 && l.Per < time.Millisecond:
		return invalid("a Rate needs a Per of at least 1ms")
	case l.Rate == 0 && l.Per > 0:
		return invalid("a Per needs a Rate")
	}
	return nil
}
