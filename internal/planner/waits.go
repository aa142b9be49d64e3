package planner

import (
	"maps"
	"time"
)

// scope is a task or a group.
type scope struct{ task, group string }

// wait keeps a worker from asking for jobs that a limit won't give it.
type wait struct {
	until time.Time
	// backoff is set where the limit waits for a job to end, which may happen unseen on another worker.
	backoff time.Duration
}

func (p *Planner) waiting(s Stream, now time.Time) bool {
	return len(p.waits) > 0 && (p.waits[scope{task: s.Task}].until.After(now) || p.waits[scope{group: s.Group}].until.After(now))
}

func (p *Planner) noteLimit(s Stream, l *Limit, now time.Time) {
	if l.Spent == "" {
		return
	}
	key := scope{group: s.Group}
	if l.Spent == "task" {
		key = scope{task: s.Task}
	}
	if l.Wait > 0 {
		p.waits[key] = wait{until: now.Add(min(time.Duration(l.Wait*float64(time.Second)), p.longestWait))}
	} else if old := p.waits[key]; !old.until.After(now) {
		backoff := min(max(2*old.backoff, 25*time.Millisecond), p.longestWait)
		p.waits[key] = wait{until: now.Add(backoff), backoff: backoff}
	}
}

// JobEnded ends the waits for a job of this stream to end.
func (p *Planner) JobEnded(s Stream) {
	for _, key := range []scope{{task: s.Task}, {group: s.Group}} {
		if p.waits[key].backoff > 0 {
			delete(p.waits, key)
		}
	}
}

// GroupSnoozed passes over a group for a while.
func (p *Planner) GroupSnoozed(group string, d time.Duration, now time.Time) {
	p.waits[scope{group: group}] = wait{until: now.Add(min(d, p.longestWait))}
}

// LimitsChanged forgets all that limits have said.
func (p *Planner) LimitsChanged() {
	clear(p.waits)
	for _, s := range p.streams {
		s.limited = false
	}
}

// pruneWaits drops those that ended long enough ago for their backoff not to matter.
func (p *Planner) pruneWaits(now time.Time) {
	maps.DeleteFunc(p.waits, func(_ scope, w wait) bool { return now.Sub(w.until) > time.Second })
}

// NextWaitEnd returns when the first wait that ends after "since" does, or zero.
func (p *Planner) NextWaitEnd(since time.Time) (next time.Time) {
	for _, w := range p.waits {
		if w.until.After(since) && (next.IsZero() || w.until.Before(next)) {
			next = w.until
		}
	}
	return next
}
