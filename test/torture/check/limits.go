package check

import (
	"cmp"
	"fmt"
	"slices"
	"sort"
	"strings"

	"github.com/pgwork/pgwork/test/torture/history"
)

// ruleFor returns the rule of a task or a group: its own, or else the longest pattern that matches.
func ruleFor(rules map[string]history.Rule, name string) history.Rule {
	rule, ok := rules[name]
	for n := len(name); !ok && n > 0; n-- {
		rule, ok = rules[name[:n]+"*"]
	}
	return rule
}

// loosest returns the most that any rule allowed a task or a group at some time in a span. A set of
// rules may be in force from when its transaction began until the next one's was answered.
func (c *Checker) loosest(name string, from, to history.Time) history.Rule {
	sets := c.events[history.Limits]
	first := sort.Search(len(sets), func(i int) bool { return sets[i].At >= from }) - 1
	if first < 0 {
		return history.Rule{}
	}
	looser := func(a, b int) int { // zero is no limit
		if a == 0 || b == 0 {
			return 0
		}
		return max(a, b)
	}
	rule := ruleFor(sets[first].Rules, name)
	for _, set := range sets[first+1:] {
		if set.Then > to {
			break
		}
		next := ruleFor(set.Rules, name)
		rule = history.Rule{Concurrency: looser(rule.Concurrency, next.Concurrency), Rate: looser(rule.Rate, next.Rate), Per: min(rule.Per, next.Per)}
	}
	return rule
}

// limitNames give the names under which a run may be limited.
var limitNames = []func(*run) string{
	func(r *run) string { return "task:" + r.job.Task },
	func(r *run) string { return strings.TrimSuffix("group:"+r.job.Group, "group:") },
}

// concurrency goes by the rules under which the runs were claimed, since a new rule stops no job.
func (c *Checker) concurrency(f *Finding) {
	for _, name := range limitNames {
		c.atMost(f, name, func(name string, open []*run) int {
			last := open[len(open)-1]
			from := last.claim.Then
			for _, r := range open {
				if r.start.At >= last.claim.Then { // either may have been claimed first
					from = min(from, r.claim.Then)
				}
			}
			return c.loosest(name, from, last.start.At).Concurrency
		})
	}
}

// rate goes by the claims of runs, since a slow network can bunch the starts that follow them. A claim
// was charged at some time between the start of its transaction and its stamp.
func (c *Checker) rate(f *Finding) {
	for _, name := range limitNames {
		for name, runs := range groupBy(c.runs, name) {
			slices.SortFunc(runs, func(a, b *run) int { return cmp.Compare(a.claim.Claim, b.claim.Claim) })
			for i, last := range runs {
				from, to := last.claim.Then, last.claim.Claim
				rule := c.loosest(name, from, to)
				if rule.Rate == 0 || i < rule.Rate {
					continue
				}
				for _, r := range runs[i-rule.Rate : i] {
					from = min(from, r.claim.Then)
				}
				if throughout := c.loosest(name, from, to); throughout.Rate == rule.Rate {
					f.holds(to >= from.Add(throughout.Per), func() string {
						return fmt.Sprintf("%s had %d claims from %d to %d", name, rule.Rate+1, from, to)
					})
				}
			}
		}
	}
}
