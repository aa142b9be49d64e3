package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pgwork/pgwork/test/torture/history"
)

// durable makes sure of the ledger and the claims, on which every other rule relies.
func (c *Checker) durable(f *Finding) {
	for _, t := range c.txs {
		f.holds(t.committed && t.commit.At != 0 || !t.committed && t.acked == never || c.maybeLost(t), func() string {
			return fmt.Sprintf("transaction %d: commit sent %t, answered %t, in the ledger %t", t.id, t.commit.At != 0, t.acked != never, t.committed)
		})
	}
	for _, e := range slices.Concat(c.events[history.Start], c.events[history.Tick]) {
		_, lasted := c.claims[keyOfClaim(e)]
		_, lost := c.lossDuring(e.Claim, e.At)
		f.holds(lasted || lost, func() string { return fmt.Sprintf("job %d ran at %d, and its claim is gone", e.ID, e.At) })
	}
}

func (c *Checker) finished(f *Finding) {
	for _, t := range c.txs {
		counts := c.bulkRuns[t.id]
		for i := int64(0); t.committed && i < t.begin.N; i++ {
			f.holds(counts != nil && counts[i] > 0, func() string { return fmt.Sprintf("bulk job %d never ran", t.id*history.MaxBulk+i) })
		}
	}
	for _, j := range c.jobs {
		// A job that died of crashes was retried, which its key can forbid.
		if j.exists() && !j.replaces() && !j.canceled && (!j.crashed || j.Key == "") {
			f.holds(j.finishing() != never, j.violation("never finished"))
		}
	}
}

func (c *Checker) phantom(f *Finding) {
	for id, counts := range c.bulkRuns {
		t := c.txs[id]
		for i, n := range counts {
			if n > 0 {
				f.holds(t != nil && (t.committed || c.maybeLost(t)) && int64(i) < t.begin.N, func() string {
					return fmt.Sprintf("bulk job %d ran, and was never committed", id*history.MaxBulk+int64(i))
				})
			}
		}
	}
	for _, j := range c.jobs {
		for _, r := range j.runs {
			f.holds(j.exists() && r.start.At > j.tx.commit.At && (r.start.ID == j.ID || j.Mode == history.Append), func() string {
				return fmt.Sprintf("%v ran as job %d in run %d; committed: %t", j, r.start.ID, r.start.Run, j.exists())
			})
		}
	}
}

func (c *Checker) complete(f *Finding) {
	effects := groupBy(c.events[history.Effect], func(e history.Event) int64 { return e.Ref })
	for _, j := range c.jobs {
		if !j.Complete {
			continue
		}
		want := 0
		if j.exists() && !j.canceled && !j.Doomed {
			want = 1
		}
		f.holds(len(effects[j.Ref]) == want, func() string {
			return fmt.Sprintf("%v took effect %d times, not %d", j, len(effects[j.Ref]), want)
		})
	}
}

func (c *Checker) attempts(f *Finding) {
	for _, e := range c.events[history.Bulk] {
		f.holds(false, func() string { return fmt.Sprintf("bulk job %d, or one in its batch, had spent an attempt", e.Refs[0]) })
	}
	for _, runs := range groupBy(c.runs, func(r *run) int64 { return r.start.ID }) {
		for _, r := range runs {
			earned := r.start.N == 1 || slices.ContainsFunc(runs, func(earlier *run) bool {
				return earlier.start.N == r.start.N-1 && earlier.end.Outcome == history.Failed && earlier.end.At <= r.start.At
			})
			f.holds(earned && (!r.job.Doomed || r.start.N <= history.DoomedAttempts), func() string {
				return fmt.Sprintf("%v ran attempt %d in run %d", r.job, r.start.N, r.start.Run)
			})
		}
	}
}

func (c *Checker) steps(f *Finding) {
	for _, j := range c.jobs {
		var first int64
		for _, r := range j.runs {
			if r.step == 0 {
				continue
			}
			if first == 0 {
				first = r.step
				f.holds(slices.ContainsFunc(j.runs, func(own *run) bool { return own.start.Run == first }),
					j.violation("got a step's result from a run that never had the job"))
			} else {
				f.holds(r.step == first, j.violation("got two results from one step"))
			}
		}
	}
}

// ticks wants every tick from a schedule's first until the faults were over.
func (c *Checker) ticks(f *Finding) {
	ran := groupBy(c.events[history.Tick], func(e history.Event) string {
		if _, lasted := c.claims[keyOfClaim(e)]; !lasted {
			return ""
		}
		return e.Name
	})
	for _, schedule := range c.events[history.Schedule] {
		first, last := c.calm(), c.calm()
		jobs := map[history.Time][]int64{}
		for _, e := range ran[schedule.Name] {
			first, last = min(first, e.Then), max(last, e.Then)
			if !slices.Contains(jobs[e.Then], e.ID) {
				jobs[e.Then] = append(jobs[e.Then], e.ID)
			}
		}
		for tick := first; tick <= last; tick = tick.Add(schedule.Per) {
			f.holds(len(jobs[tick]) == 1, func() string { return fmt.Sprintf("tick %d of %s made the jobs %v", tick, schedule.Name, jobs[tick]) })
			delete(jobs, tick)
		}
		for tick := range jobs {
			f.holds(false, func() string { return fmt.Sprintf("%d is not a tick of %s", tick, schedule.Name) })
		}
	}
}

func (c *Checker) stranded(f *Finding) {
	explained := map[int64]bool{}
	for _, j := range c.jobs {
		if !j.exists() {
			continue
		}
		row := c.rows[j.ID]
		switch {
		case j.canceled:
			f.holds(row.Name == "canceled", j.violation("was canceled, and its state is "+row.Name))
		case j.Doomed:
			f.holds(row.Name == "dead" && row.N == history.DoomedAttempts, j.violation("should be dead, with all attempts spent"))
		case j.crashed && j.Key != "" && row.Name == "dead":
		case j.sharesRow() && row.Name == "canceled" && strings.Contains(row.Text, "replaced"):
		default:
			continue
		}
		explained[j.ID] = true
	}
	for id, row := range c.rows {
		f.holds(explained[id], func() string { return fmt.Sprintf("job %d is still %s, with the error %q", id, row.Name, row.Text) })
	}
}

func (c *Checker) leftovers(f *Finding) {
	for _, e := range c.events[history.Leftover] {
		f.holds(e.N == 0, func() string { return fmt.Sprintf("%s: %d", e.Name, e.N) })
	}
}

func (c *Checker) trouble(f *Finding) {
	f.Checked = len(c.txs) + len(c.runs)
	for _, e := range c.events[history.Trouble] {
		f.holds(false, func() string { return fmt.Sprintf("process %d: %s", e.Process, e.Text) })
	}
}
