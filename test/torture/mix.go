package torture

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/pgwork/pgwork/test/torture/history"
)

// mixer makes up jobs that use every feature, alone and together.
type mixer struct {
	rng    *rand.Rand
	serial func() int64
}

func (m mixer) oneIn(n int) bool { return m.rng.IntN(n) == 0 }

func (m mixer) upTo(d time.Duration) time.Duration { return time.Duration(1 + m.rng.Int64N(int64(d))) }

func pick[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

// name is one of n that all producers share for two seconds. Names are fought over, and then fall idle.
func (m mixer) name(prefix string, n int) string {
	return fmt.Sprintf("%s:%d:%d", prefix, time.Now().Unix()/2%1e5, m.rng.IntN(n))
}

// simple returns a job that can have any key.
func (m mixer) simple() history.Job {
	j := history.Job{Ref: m.serial(), Task: taskPlain, Priority: -1 - m.rng.IntN(2), Work: m.upTo(20 * time.Millisecond)}
	if m.oneIn(4) {
		j.Lane = m.name("lane", 12)
	}
	if m.oneIn(4) {
		j.Group = pick(m.rng, m.name("tenant", 2), m.name("crowd", 20))
	}
	if m.oneIn(8) {
		j.Delay = m.upTo(pick(m.rng, 100*time.Millisecond, 2*time.Second))
	}
	if m.oneIn(5) {
		j.Fails = 1 + m.rng.IntN(2)
	}
	if m.oneIn(20) {
		j.SnoozeUntil = history.Now().Add(m.upTo(300 * time.Millisecond))
	}
	return j
}

// free returns a job with no key.
func (m mixer) free() history.Job {
	j := m.simple()
	j.Task = pick(m.rng, taskPlain, taskPlain, taskPlain, taskPlain, taskPlain, taskKept, taskBatch, taskNarrow, taskRated)
	j.Doomed, j.Step, j.Complete = m.oneIn(25), m.oneIn(8), m.oneIn(5)
	switch {
	case j.Task == taskRated:
		j.Group = m.name("host", 2)
	case j.Task == taskPlain && (m.oneIn(20) || cancelable(j) && m.oneIn(4)): // long enough to need renewals, and to meet a fault or a Cancel
		j.Work, j.Lane, j.Group, j.Fails, j.Doomed, j.Complete = m.upTo(3*lease/2), "", "", 0, false, m.oneIn(2)
	}
	if m.oneIn(8) {
		then := m.simple()
		then.Delay = 0
		j.Then = &then
	}
	return j
}

// family returns some jobs, and children of them and of earlier ones. Only a job whose ref is
// cancelable may be canceled, and no job needs that one to succeed.
func (m mixer) family(earlier []history.Job) (jobs []history.Job) {
	for range 1 + m.rng.IntN(12) {
		jobs = append(jobs, m.free())
	}
	switch m.rng.IntN(8) {
	case 0:
		m.crowd(jobs)
	case 1, 2:
		lane := m.name("lane", 12)
		for i := range jobs {
			if jobs[i].Work < lease/10 {
				jobs[i].Lane = lane
			}
		}
	}
	parents := append(earlier[:len(earlier):len(earlier)], jobs...)
	for range m.rng.IntN(3) {
		child := m.free()
		for _, i := range m.rng.Perm(len(parents))[:min(len(parents), 1+m.rng.IntN(3))] {
			switch p := parents[i]; {
			case hasParents(p) && m.oneIn(2): // keeps the chains short
			case p.Doomed || cancelable(p) || m.oneIn(4):
				child.AfterFinished = append(child.AfterFinished, p.Ref)
			default:
				child.After = append(child.After, p.Ref)
			}
		}
		jobs = append(jobs, child)
	}
	return jobs
}

// crowd makes jobs press on one limit together.
func (m mixer) crowd(jobs []history.Job) {
	limited := pick(m.rng,
		history.Job{Task: taskNarrow},
		history.Job{Task: taskPlain, Group: m.name("tenant", 2)},
		history.Job{Task: taskRated, Group: m.name("host", 2)})
	for i := range jobs {
		j := &jobs[i]
		j.Task, j.Group, j.Lane, j.Work = limited.Task, limited.Group, "", m.upTo(60*time.Millisecond)
	}
}

func hasParents(j history.Job) bool { return len(j.After)+len(j.AfterFinished) > 0 }

func cancelable(j history.Job) bool { return j.Ref%5 == 0 }

// keyed returns jobs for one EnqueueMany, which may name a key twice.
func (m mixer) keyed() (jobs []history.Job) {
	for range 1 + m.rng.IntN(8) {
		j := m.simple()
		j.Mode = pick(m.rng, history.Unique, history.UniqueFor, history.Debounce, history.Throttle)
		j.Key = m.name(string(j.Mode), 3)
		switch {
		case j.Mode == history.UniqueFor: // the name must outlive the window
			j.Key = fmt.Sprint(j.Mode, ":", m.rng.IntN(3))
		case j.Mode == history.Debounce && m.oneIn(2):
			j.Work *= 5
		}
		jobs = append(jobs, j)
	}
	return jobs
}

// appended returns one item for add_job to append to its key's payload.
func (m mixer) appended() []history.Job {
	return []history.Job{{
		Ref: m.serial(), Task: appendTask.Name, Mode: history.Append, Key: m.name("append", 2),
		Work: m.upTo(200 * time.Millisecond), Fails: m.rng.IntN(2),
	}}
}
