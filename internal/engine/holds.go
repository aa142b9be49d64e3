package engine

import (
	"maps"
	"time"
)

// scope is a task or a group.
type scope struct{ task, group string }

// hold keeps a worker from asking for jobs that a limit won't give it.
type hold struct {
	until time.Time
	// backoff is set where the limit waits for a job to end, which another worker may do unseen.
	backoff time.Duration
}

type holds map[scope]hold

func (h holds) has(s Stream, now time.Time) bool {
	return len(h) > 0 && (h[scope{task: s.Task}].until.After(now) || h[scope{group: s.Group}].until.After(now))
}

// note records what a limit said of a stream. No hold lasts longer than longest, since a limit may
// change without notice.
func (h holds) note(s Stream, l *Limit, now time.Time, longest time.Duration) {
	if l.Spent == "" {
		return
	}
	key := scope{group: s.Group}
	if l.Spent == "task" {
		key = scope{task: s.Task}
	}
	if l.Wait > 0 {
		h[key] = hold{until: now.Add(min(time.Duration(l.Wait*float64(time.Second)), longest))}
	} else if old := h[key]; !old.until.After(now) {
		backoff := min(max(2*old.backoff, 25*time.Millisecond), longest)
		h[key] = hold{until: now.Add(backoff), backoff: backoff}
	}
}

// free lifts the holds that waited for a job of this stream to end.
func (h holds) free(s *Stream) {
	for _, key := range []scope{{task: s.Task}, {group: s.Group}} {
		if h[key].backoff > 0 {
			delete(h, key)
		}
	}
}

// prune drops holds that ended long enough ago for their backoff not to matter.
func (h holds) prune(now time.Time) {
	maps.DeleteFunc(h, func(_ scope, held hold) bool { return now.Sub(held.until) > time.Second })
}

// nextEnd returns when the first hold that ends after "since" does, or zero.
func (h holds) nextEnd(since time.Time) (next time.Time) {
	for _, held := range h {
		if held.until.After(since) {
			next = earliest(next, held.until)
		}
	}
	return next
}

// earliest treats the zero time as never.
func earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}
