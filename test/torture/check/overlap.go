package check

import (
	"fmt"
	"slices"
)

// atMost checks how many runs of one name were held at once. Runs with no name are free, and so are
// those for which limit, given the runs that were open as the last of them started, returns zero.
func (c *Checker) atMost(f *Finding, name func(*run) string, limit func(name string, open []*run) int) {
	for name, runs := range groupBy(c.runs, name) {
		var open []*run
		for _, r := range runs {
			if r.held == 0 {
				continue
			}
			open = append(slices.DeleteFunc(open, func(o *run) bool { return o.held <= r.start.At }), r)
			if n := limit(name, open); n > 0 {
				f.holds(len(open) <= n, func() string {
					return fmt.Sprintf("%s had %d runs at once, from %d to %d", name, len(open), open[0].start.Run, r.start.Run)
				})
			}
		}
	}
}

func one(string, []*run) int { return 1 }

func (c *Checker) exclusive(f *Finding) {
	c.atMost(f, func(r *run) string { return fmt.Sprint("job ", r.start.ID) }, one)
}

func (c *Checker) laneOverlap(f *Finding) {
	c.atMost(f, func(r *run) string { return r.job.Lane }, one)
}

func (c *Checker) keyOverlap(f *Finding) {
	c.atMost(f, func(r *run) string { return r.job.Key }, one)
}
