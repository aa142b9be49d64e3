package planner

import "time"

// wait keeps a worker from asking for a task that a limit or a pause won't give it. Groups need
// none: the database puts off their turns.
type wait struct {
	until time.Time
	// backoff is set where the limit waits for a job to end, which may happen unseen on another worker.
	backoff time.Duration
}

func (t *task) waiting(now time.Time) bool { return t.wait.until.After(now) }

// allowed reports whether the task's limit may let a claim take any of its jobs.
func (t *task) allowed(want Demand, now time.Time) bool {
	return !t.waiting(now) && (want.Room > 0 || !t.limited)
}

func (p *Planner) holdTask(t *task, l *Limit, now time.Time) {
	if l.TaskWait != nil {
		t.wait = wait{until: now.Add(min(time.Duration(*l.TaskWait*float64(time.Second)), p.longestWait))}
	} else if !t.waiting(now) {
		backoff := min(max(2*t.wait.backoff, 25*time.Millisecond), p.longestWait)
		t.wait = wait{until: now.Add(backoff), backoff: backoff}
	}
	t.setAside = true
}

// JobEnded ends a task's wait for one of its jobs to end.
func (p *Planner) JobEnded(task string) {
	if t := p.tasks[task]; t.wait.backoff > 0 {
		t.wait = wait{}
	}
}

// LimitsChanged forgets all that limits have said.
func (p *Planner) LimitsChanged() {
	p.onlyLimited = false
	for _, t := range p.tasks {
		t.wait, t.limited = wait{}, false
	}
}

// NextWaitEnd returns when the first wait that ends after "since" does, or zero.
func (p *Planner) NextWaitEnd(since time.Time) (next time.Time) {
	for _, t := range p.tasks {
		if t.waiting(since) {
			next = Earliest(next, t.wait.until)
		}
	}
	return next
}
