package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pgwork/pgwork/test/torture/history"
)

// atMost checks that no more than limit runs of one name were held at once. Runs with no name are free.
func (c *Checker) atMost(f *Finding, limit int64, name func(*run) string) {
	for name, runs := range groupBy(c.runs, name) {
		var open []*run
		for _, r := range runs {
			if r.held == 0 {
				continue
			}
			open = append(slices.DeleteFunc(open, func(o *run) bool { return o.held <= r.start.At }), r)
			f.holds(int64(len(open)) <= limit, func() string {
				return fmt.Sprintf("%s had %d runs at once, from %d to %d", name, len(open), open[0].start.Run, r.start.Run)
			})
		}
	}
}

func (c *Checker) exclusive(f *Finding) {
	c.atMost(f, 1, func(r *run) string { return fmt.Sprint("job ", r.start.ID) })
}

func (c *Checker) laneOverlap(f *Finding) {
	c.atMost(f, 1, func(r *run) string { return r.job.Lane })
}

func (c *Checker) keyOverlap(f *Finding) {
	c.atMost(f, 1, func(r *run) string { return r.job.Key })
}

func (c *Checker) concurrency(f *Finding) {
	for _, limit := range c.events[history.Limit] {
		if limit.Per != 0 {
			continue
		}
		c.atMost(f, limit.N, func(r *run) string {
			for _, name := range []string{"task:" + r.job.Task, "group:" + r.job.Group} {
				if strings.HasPrefix(name, limit.Name) {
					return name
				}
			}
			return ""
		})
	}
}

// rate goes by claims, as the promise does. A slow network can bunch the starts that follow them.
func (c *Checker) rate(f *Finding) {
	claims := map[string][]history.Time{}
	for _, e := range c.events[history.Claim] {
		claims[e.Name] = append(claims[e.Name], e.Then)
	}
	for name, times := range claims {
		slices.Sort(times)
		for _, limit := range c.events[history.Limit] {
			if limit.Per == 0 || !strings.HasPrefix(name, limit.Name) {
				continue
			}
			for i, n := int(limit.N), int(limit.N); i < len(times); i++ {
				f.holds(times[i] >= times[i-n].Add(limit.Per), func() string {
					return fmt.Sprintf("%s had %d claims from %d to %d", name, n+1, times[i-n], times[i])
				})
			}
		}
	}
}
