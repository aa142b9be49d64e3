package engine

import (
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"time"
)

const (
	// keysPerRound bounds a round of retries, since finding a key busy takes a millisecond.
	keysPerRound = 100
	// timeInLine is how long a round goes on joining the lines for keys.
	timeInLine = 250 * time.Millisecond
)

// pendingOutcomes are those that met a lock. Most often an application holds a key that their Then
// needs. They are retried in a loop of their own, so that they hold up no others. It is guarded by mu.
type pendingOutcomes struct {
	byNeed  map[string]*pendingSet
	untried []*pendingSet
}

// pendingSet holds the outcomes that need the same keys and parents, and so share one fate.
type pendingSet struct {
	need string
	keys []Key
	// holders has, for each key, who held it at the last look. Only the retrying loop uses it.
	holders []int64
	jobs    []*Job // guarded by mu
}

// needs returns the keys that storing an outcome locks, in lock order, and a text that stands for those
// and for the parents that must have committed. The text is empty if it needs neither.
func (o *Outcome) needs() (keys []Key, need string) {
	if o.Report == nil {
		return nil, ""
	}
	var parts []string
	for _, next := range o.Report.Then {
		if next.Key != "" {
			keys = append(keys, Key{next.Key, next.Task})
		}
		if next.HasParents {
			parts = append(parts, next.Options)
		}
	}
	slices.SortFunc(keys, func(a, b Key) int { return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.Task, b.Task)) })
	keys = slices.Compact(keys)
	for _, key := range keys {
		parts = append(parts, key.Name, key.Task)
	}
	return keys, strings.Join(parts, "\x00")
}

// setAside hands outcomes to the retrying loop.
func (e *Engine) setAside(jobs []*Job) {
	if len(jobs) == 0 {
		return
	}
	e.release(jobs, Settled{Pending: jobs}) // so that claims don't wait for those that are on their way back
	for _, job := range jobs {
		keys, need := job.Outcome.needs()
		e.mu.Lock()
		set := e.pending.byNeed[need]
		if set == nil {
			set = &pendingSet{need: need, keys: keys}
			e.pending.byNeed[need], e.pending.untried = set, append(e.pending.untried, set)
			e.outcomesSetAside.raise()
		}
		set.jobs = append(set.jobs, job)
		e.mu.Unlock()
	}
}

// setAsideIf sets aside those outcomes that need something, if "busy" says so of it, and returns the rest.
func (e *Engine) setAsideIf(batch []*Job, busy func(need string) bool) (rest []*Job) {
	var aside []*Job
	rest = slices.DeleteFunc(batch, func(job *Job) bool {
		_, need := job.Outcome.needs()
		waits := need != "" && busy(need)
		if waits {
			aside = append(aside, job)
		}
		return waits
	})
	e.setAside(aside)
	return rest
}

// isAwaited reports whether other outcomes are already pending for the same need.
func (e *Engine) isAwaited(need string) bool {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.pending.byNeed[need] != nil
}

// retryPending runs until ctx ends. It tries a new set at once, since that may only have shared a call
// with a busy key. The others take turns, at growing intervals.
func (e *Engine) retryPending(ctx context.Context) {
	var (
		inLine    []*pendingSet
		retry     <-chan time.Time
		fruitless int
	)
	weight := func(set *pendingSet) int { return max(len(set.keys), 1) }
	for {
		var round []*pendingSet
		select {
		case <-ctx.Done():
			return
		case <-e.outcomesSetAside:
			e.mu.Lock()
			if round, e.pending.untried = cut(e.pending.untried, keysPerRound, weight); len(e.pending.untried) > 0 {
				e.outcomesSetAside.raise()
			}
			e.mu.Unlock()
			fruitless = 0
		case <-retry:
			round, inLine = cut(inLine, keysPerRound, weight)
			retry = nil
			fruitless++
		}
		started := time.Now()
		if !e.retry(ctx, round) {
			return
		}
		e.mu.Lock()
		for _, set := range round {
			if len(set.jobs) > 0 {
				inLine = append(inLine, set)
			} else {
				delete(e.pending.byNeed, set.need)
				fruitless = 0
			}
		}
		e.mu.Unlock()
		if retry == nil && len(inLine) > 0 { // half of the time or more, the connection is left to others
			retry = time.After(max(RetryDelay(fruitless), time.Since(started)))
		}
	}
}

// retry stores the sets whose keys can be had, and is false if the worker has to stop.
//
// A key that one transaction holds is only looked at, since that may last for hours. A key that passes
// from one transaction to the next may never be seen free, so for that the worker joins the line.
func (e *Engine) retry(ctx context.Context, sets []*pendingSet) (ok bool) {
	var keys []Key
	for _, set := range sets {
		keys = append(keys, set.keys...)
	}
	holders, ok := e.keyHolders(ctx, keys)
	if len(holders) < len(keys) {
		return ok
	}
	var free, passing []*pendingSet
	for _, set := range sets {
		before := set.holders
		set.holders, holders = slices.Clone(holders[:len(set.keys)]), holders[len(set.keys):]
		busy, held := false, false
		for i, holder := range set.holders {
			busy = busy || holder != 0
			held = held || holder != 0 && (before == nil || before[i] == holder)
		}
		if !busy {
			free = append(free, set)
		} else if !held {
			passing = append(passing, set)
		}
	}

	left, ok := e.storeSets(ctx, nil, free...)
	if left && len(free) > 1 { // one has met a lock after all
		for _, set := range free {
			if ok {
				_, ok = e.storeSets(ctx, nil, set)
			}
		}
	}
	rand.Shuffle(len(passing), func(i, j int) { passing[i], passing[j] = passing[j], passing[i] }) // time may run out
	for stopAt := time.Now().Add(timeInLine); ok && len(passing) > 0 && time.Now().Before(stopAt); passing = passing[1:] {
		_, ok = e.storeSets(ctx, passing[0].keys, passing[0])
	}
	return ok
}

// keyHolders returns fewer holders than keys if it met a lock.
func (e *Engine) keyHolders(ctx context.Context, keys []Key) (holders []int64, ok bool) {
	for page := range slices.Chunk(keys, keysPerRound) {
		if !e.persist(ctx, func(ctx context.Context) error {
			found, err := e.Store.KeyHolders(ctx, page)
			if holders = append(holders, found...); errors.Is(err, ErrLocked) {
				return nil
			}
			return err
		}) {
			return nil, false
		}
	}
	return holders, true
}

// storeSets stores the outcomes of some sets together, and reports whether any are left.
func (e *Engine) storeSets(ctx context.Context, await []Key, sets ...*pendingSet) (left, ok bool) {
	var jobs, pending []*Job
	e.mu.Lock()
	for _, set := range sets {
		jobs, set.jobs = append(jobs, set.jobs...), nil
	}
	e.mu.Unlock()
	for len(jobs) > 0 {
		n := batchLength(jobs)
		locked, ok := e.store(ctx, jobs[:n:n], await)
		if !ok {
			return true, false
		}
		jobs, pending = jobs[n:], append(pending, locked...)
	}
	e.setAside(pending)
	return len(pending) > 0, true
}
