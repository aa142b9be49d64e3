package check

import (
	"fmt"
	"slices"

	"github.com/pgwork/pgwork/test/torture/history"
)

// due leaves out a throttled job, which takes the run time of the one that it replaces.
func (c *Checker) due(f *Finding) {
	for _, j := range c.jobs {
		if j.Delay > 0 && j.Mode != history.Throttle && len(j.runs) > 0 {
			f.holds(j.started() >= j.tx.begin.At.Add(j.Delay), j.violation("started before its delay was over"))
		}
	}
}

func waitsFor(f *Finding, later, earlier *job) {
	if len(later.runs) > 0 {
		f.holds(!earlier.unfinishedAt(later.started()), func() string { return fmt.Sprint(later, " started before ", earlier, " had finished") })
	}
}

// laneOrder is about the jobs that join their lane as they are enqueued.
func (c *Checker) laneOrder(f *Finding) {
	for _, lane := range groupBy(c.jobs, func(j *job) string {
		if !j.exists() || j.Delay > 0 || j.sharesRow() || j.follows != nil || len(j.After)+len(j.AfterFinished) > 0 {
			return ""
		}
		return j.Lane
	}) {
		for _, earlier := range lane {
			for _, later := range lane {
				if earlier.enqueuedBefore(later) {
					waitsFor(f, later, earlier)
				}
			}
		}
	}
}

func (c *Checker) parents(f *Finding) {
	for _, j := range c.jobs {
		for _, ref := range slices.Concat(j.After, j.AfterFinished) {
			waitsFor(f, j, c.byRef[ref])
		}
		// Complete enqueues what follows before its handler has returned.
		if j.follows != nil && len(j.runs) > 0 {
			f.holds(j.follows.finishing() <= j.started(), j.violation("started before the job that it follows had succeeded"))
		}
	}
}

// byKey groups the stored jobs of some key modes. A key is used by one task and in one way.
func (c *Checker) byKey(modes ...history.KeyMode) map[string][]*job {
	return groupBy(c.jobs, func(j *job) string {
		if j.exists() && slices.Contains(modes, j.Mode) {
			return j.Key
		}
		return ""
	})
}

func (c *Checker) unique(f *Finding) {
	holders := c.byKey(history.Unique, history.UniqueFor)
	for key, jobs := range holders {
		for i, a := range jobs {
			for _, b := range jobs[:i] {
				both := max(a.tx.acked, b.tx.acked)
				if both == never {
					continue
				}
				tooSoon := a.Mode == history.UniqueFor && both < min(a.tx.begin.At, b.tx.begin.At).Add(history.UniqueWindow)
				f.holds(!tooSoon && (!a.unfinishedAt(both) || !b.unfinishedAt(both)), func() string {
					return fmt.Sprint(a, " and ", b, " both held ", key)
				})
			}
		}
	}
	for _, j := range c.jobs {
		if j.tx.committed && j.Existing && !j.sharesRow() {
			f.holds(slices.ContainsFunc(holders[j.Key], func(holder *job) bool { return holder.ID == j.ID }),
				j.violation("was dropped in favor of a job that its key never had"))
		}
	}
}

func (c *Checker) debounce(f *Finding) {
	for _, jobs := range c.byKey(history.Debounce, history.Throttle) {
		for _, j := range jobs {
			f.holds(slices.ContainsFunc(jobs, func(newer *job) bool {
				return !newer.enqueuedBefore(j) && (newer.crashed || slices.ContainsFunc(newer.runs, func(r *run) bool {
					return r.start.At > j.tx.commit.At && r.end.Outcome == history.Succeeded
				}))
			}), j.violation("was followed by no run of its payload or a newer one"))
		}
	}
}
