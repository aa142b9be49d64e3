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

// among returns one of thousands of names.
func (g generator) among(prefix string) string { return fmt.Sprint(prefix, ":", g.rng.IntN(5000)) }

// simple returns a job that can have any key.
func (g generator) simple() history.Job {
	j := history.Job{Ref: g.serial(), Task: taskPlain, Priority: -1 - g.rng.IntN(2), Work: g.upTo(20 * time.Millisecond)}
	if g.oneIn(4) {
		j.Lane = g.name("lane", 12)
	}
	if g.oneIn(4) {
		j.Group = pick(g.rng, g.name("tenant:hot", 2), g.name("team", 4), g.among("tenant"))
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
		j.Work, j.Lane, j.Group, j.Fails, j.Doomed, j.Complete = g.upTo(5*lease/2), "", "", 0, false, g.oneIn(2)
	}
	if g.oneIn(8) {
		then := g.simple()
		then.Delay = 0
		if g.oneIn(4) {
			then.Mode, then.Key = history.Debounce, g.heldKey()
		}
		j.Then = &then
	}
	if g.oneIn(100) {
		j.Padding = g.rng.IntN(200_000)
	}
	return j
}

// heldKey returns a key of the plain task that an application's transaction often has locked.
func (g generator) heldKey() string { return g.name("held", 2) }

// holding returns the job with which such a transaction takes its key.
func (g generator) holding() []history.Job {
	j := g.simple()
	j.Mode, j.Key = history.Debounce, g.heldKey()
	return []history.Job{j}
}

// canaries returns a job with no group, one in a group of its own, and one whose group also has a limit.
func (g generator) canaries() (jobs []history.Job) {
	for _, prefix := range []string{"", "canary:", "tenant:canary:"} {
		j := history.Job{Ref: g.serial(), Task: history.Canary, Priority: urgent}
		if prefix != "" {
			j.Group = fmt.Sprint(prefix, j.Ref)
		}
		jobs = append(jobs, j)
	}
	return jobs
}

// crowd returns about n jobs, most of them brief, in bursts that share a group, a lane, a key or several of those.
func (g generator) crowd(n int) (jobs []history.Job) {
	for len(jobs) < n {
		if g.oneIn(2) {
			jobs = append(jobs, g.hourly())
			continue
		}
		shared := history.Job{Task: taskCrowd, Priority: -1 - g.rng.IntN(2), Group: g.among("tenant")}
		switch g.rng.IntN(4) {
		case 0:
			shared.Lane, shared.Group = g.among("lane"), pick(g.rng, shared.Group, "")
		case 1:
			shared.Mode = pick(g.rng, history.Unique, history.Debounce, history.Throttle)
			shared.Key, shared.Group = g.among(string(shared.Mode)), pick(g.rng, shared.Group, "")
		}
		for range 1 + g.rng.IntN(5) {
			j := shared
			j.Ref, j.Work, j.Step = g.serial(), g.upTo(5*time.Millisecond), j.Key == "" && g.oneIn(10)
			if g.oneIn(20) {
				j.Fails = 1
			} else if g.oneIn(20) {
				j.SnoozeUntil = history.Now().Add(g.upTo(2 * time.Second))
			} else if j.Lane == "" && g.oneIn(20) { // outlasts the others of its claim, and perhaps the primary
				j.Work = g.upTo(2 * lease)
			}
			jobs = append(jobs, j)
		}
	}
	return jobs
}

// hourly returns a job that spends a new group's rate for the hour, and leaves an urgent job waiting in it.
func (g generator) hourly() history.Job {
	group := fmt.Sprint(hourlyPrefix, g.serial())
	return history.Job{
		Ref: g.serial(), Task: taskCrowd, Priority: -1, Group: group,
		Then: &history.Job{Ref: g.serial(), Task: taskCrowd, Priority: urgent, Group: group},
	}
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
		history.Job{Task: taskPlain, Group: g.name("tenant:hot", 2)},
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
