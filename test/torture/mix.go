package torture

import (
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/pgwork/pgwork/test/torture/history"
)

// generator makes up jobs that use every feature, alone and together.
type generator struct {
	rng    *rand.Rand
	serial func() int64
}

func (g generator) oneIn(n int) bool { return g.rng.IntN(n) == 0 }

func (g generator) upTo(d time.Duration) time.Duration {
	return time.Duration(1 + g.rng.Int64N(int64(d)))
}

func pick[T any](rng *rand.Rand, from ...T) T { return from[rng.IntN(len(from))] }

// name returns one of n names that all producers use for the same two seconds, so that each name is
// first contended and then idle.
func (g generator) name(prefix string, n int) string {
	return fmt.Sprintf("%s:%d:%d", prefix, time.Now().Unix()/2%1e5, g.rng.IntN(n))
}

// simple returns a job that can have any key.
func (g generator) simple() history.Job {
	j := history.Job{Ref: g.serial(), Task: taskPlain, Priority: -1 - g.rng.IntN(2), Work: g.upTo(20 * time.Millisecond)}
	if g.oneIn(4) {
		j.Lane = g.name("lane", 12)
	}
	if g.oneIn(4) {
		j.Group = pick(g.rng, g.name("tenant", 2), g.name("crowd", 20))
	}
	if g.oneIn(8) {
		j.Delay = g.upTo(pick(g.rng, 100*time.Millisecond, 2*time.Second))
	}
	if g.oneIn(5) {
		j.Fails = 1 + g.rng.IntN(2)
	}
	if g.oneIn(20) {
		j.SnoozeUntil = history.Now().Add(g.upTo(300 * time.Millisecond))
	}
	return j
}

// free returns a job with no key.
func (g generator) free() history.Job {
	j := g.simple()
	j.Task = pick(g.rng, taskPlain, taskPlain, taskPlain, taskPlain, taskPlain, taskKept, taskBatch, taskNarrow, taskRated)
	j.Doomed, j.Step, j.Complete = g.oneIn(25), g.oneIn(8), g.oneIn(5)
	switch {
	case j.Task == taskRated:
		j.Group = g.name("host", 2)
	case j.Task == taskPlain && (g.oneIn(20) || cancelable(j) && g.oneIn(4)): // long enough to need renewals, and to meet a fault or a Cancel
		j.Work, j.Lane, j.Group, j.Fails, j.Doomed, j.Complete = g.upTo(3*lease/2), "", "", 0, false, g.oneIn(2)
	}
	if g.oneIn(8) {
		then := g.simple()
		then.Delay = 0
		j.Then = &then
	}
	return j
}

// family returns some jobs, and children of them and of earlier ones. Only a job whose ref is
// cancelable may be canceled, and no job needs that one to succeed.
func (g generator) family(earlier []history.Job) (jobs []history.Job) {
	for range 1 + g.rng.IntN(12) {
		jobs = append(jobs, g.free())
	}
	switch g.rng.IntN(8) {
	case 0:
		g.shareLimit(jobs)
	case 1, 2:
		lane := g.name("lane", 12)
		for i := range jobs {
			if jobs[i].Work < lease/10 {
				jobs[i].Lane = lane
			}
		}
	}
	parents := append(earlier[:len(earlier):len(earlier)], jobs...)
	for range g.rng.IntN(3) {
		child := g.free()
		for _, i := range g.rng.Perm(len(parents))[:min(len(parents), 1+g.rng.IntN(3))] {
			switch p := parents[i]; {
			case hasParents(p) && g.oneIn(2): // keeps the chains short
			case p.Doomed || cancelable(p) || g.oneIn(4):
				child.AfterFinished = append(child.AfterFinished, p.Ref)
			default:
				child.After = append(child.After, p.Ref)
			}
		}
		jobs = append(jobs, child)
	}
	return jobs
}

// shareLimit puts jobs under one limit, so that they compete for it.
func (g generator) shareLimit(jobs []history.Job) {
	limited := pick(g.rng,
		history.Job{Task: taskNarrow},
		history.Job{Task: taskPlain, Group: g.name("tenant", 2)},
		history.Job{Task: taskRated, Group: g.name("host", 2)})
	for i := range jobs {
		j := &jobs[i]
		j.Task, j.Group, j.Lane, j.Work = limited.Task, limited.Group, "", g.upTo(60*time.Millisecond)
	}
}

func hasParents(j history.Job) bool { return len(j.After)+len(j.AfterFinished) > 0 }

func cancelable(j history.Job) bool { return j.Ref%5 == 0 }

// keyed returns jobs for one EnqueueMany, which may name a key twice.
func (g generator) keyed() (jobs []history.Job) {
	for range 1 + g.rng.IntN(8) {
		j := g.simple()
		j.Mode = pick(g.rng, history.Unique, history.UniqueFor, history.Debounce, history.Throttle)
		j.Key = g.name(string(j.Mode), 3)
		switch {
		case j.Mode == history.UniqueFor: // the name must outlive the window
			j.Key = fmt.Sprint(j.Mode, ":", g.rng.IntN(3))
		case j.Mode == history.Debounce && g.oneIn(2):
			j.Work *= 5
		}
		jobs = append(jobs, j)
	}
	return jobs
}

// appended returns one item for add_job to append to its key's payload.
func (g generator) appended() []history.Job {
	return []history.Job{{
		Ref: g.serial(), Task: appendTask.Name, Mode: history.Append, Key: g.name("append", 2),
		Work: g.upTo(200 * time.Millisecond), Fails: g.rng.IntN(2),
	}}
}
