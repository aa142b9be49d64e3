// Package check judges the history of a torture run. A rule objects only to what the history
// proves, so a violation is a broken promise and not bad luck.
package check

import (
	"fmt"
	"slices"
	"strings"

	"github.com/pgwork/pgwork/test/torture/history"
)

var rules = []struct {
	name, says string
	check      func(*Checker, *Finding)
}{
	{"durable", "an answered commit lasts, and nothing commits unasked", (*Checker).durable},
	{"finished", "every committed job finished", (*Checker).finished},
	{"phantom", "no job ran that was rolled back, or ran under two ids", (*Checker).phantom},
	{"complete", "each Complete took effect exactly once", (*Checker).complete},
	{"exclusive", "no job ran twice at once", (*Checker).exclusive},
	{"fenced", "a run whose claim a failover lost was canceled", (*Checker).fenced},
	{"progress", "no canary waited long beside a free worker", (*Checker).progress},
	{"attempts", "only a failure spent an attempt", (*Checker).attempts},
	{"due", "no job started before its time", (*Checker).due},
	{"lane-overlap", "no lane ran two jobs at once", (*Checker).laneOverlap},
	{"lane-order", "no lane ran out of order", (*Checker).laneOrder},
	{"key-overlap", "no key ran two jobs at once", (*Checker).keyOverlap},
	{"unique", "no unique key had two jobs", (*Checker).unique},
	{"debounce", "each replacing payload ran, or a newer one did", (*Checker).debounce},
	{"concurrency", "no concurrency limit was exceeded", (*Checker).concurrency},
	{"rate", "no rate limit was exceeded", (*Checker).rate},
	{"parents", "no child ran early", (*Checker).parents},
	{"steps", "a stored step kept its result", (*Checker).steps},
	{"ticks", "each tick made one job", (*Checker).ticks},
	{"stranded", "only dead and canceled jobs remain, each for a reason", (*Checker).stranded},
	{"leftovers", "nothing remains of the jobs that are gone", (*Checker).leftovers},
	{"trouble", "no process met an error that no fault explains", (*Checker).trouble},
}

// Finding is what one rule found.
type Finding struct {
	Rule, Says string
	// Checked is how many cases the rule looked at, and Violations how many of them broke it.
	Checked, Violations int
	// Examples describes the first few violations.
	Examples []string
}

// holds counts one case. It calls describe only for a violation.
func (f *Finding) holds(ok bool, describe func() string) {
	f.Checked++
	if ok {
		return
	}
	if f.Violations++; f.Violations <= 5 {
		f.Examples = append(f.Examples, describe())
	}
}

// Report is the verdict on a history.
type Report struct {
	Findings []Finding
	// Jobs counts committed enqueues, and Bulk those of them that used no feature.
	Jobs, Bulk int
	// RolledBack counts the jobs of transactions that didn't commit.
	RolledBack int
	// Unanswered counts commits that got no reply, and Landed those of them that took effect.
	Unanswered, Landed int
	// LostCommits counts the answered commits that failovers lost, and LostRuns the runs whose claims they lost.
	LostCommits, LostRuns int
	// Groups, Lanes and Keys count the names that committed jobs had.
	Groups, Lanes, Keys int
	// Repeats counts the runs that only a fault made necessary.
	Repeats int
	// Crashed counts the jobs that died of crashes.
	Crashed int
	Faults  map[string]int
}

// Report judges the events added so far.
func (c *Checker) Report() Report {
	c.link()
	r := c.tally()
	for _, rule := range rules {
		f := Finding{Rule: rule.name, Says: rule.says}
		rule.check(c, &f)
		r.Findings = append(r.Findings, f)
	}
	return r
}

func (c *Checker) tally() Report {
	r := Report{Faults: map[string]int{}, Crashed: len(c.indexBy(history.Crashed, byID)), LostRuns: len(c.lostRuns)}
	names := func(name func(*job) string) int {
		return len(groupBy(c.jobs, func(j *job) string {
			if !j.exists() {
				return ""
			}
			return name(j)
		}))
	}
	r.Groups = names(func(j *job) string { return j.Group })
	r.Lanes = names(func(j *job) string { return j.Lane })
	r.Keys = names(func(j *job) string { return j.Key })
	for _, e := range c.events[history.Fault] {
		r.Faults[e.Name]++
	}
	for _, t := range c.txs {
		if size := int(t.begin.N) + len(t.begin.Jobs); t.committed {
			r.Jobs, r.Bulk = r.Jobs+size, r.Bulk+int(t.begin.N)
		} else if t.acked != never {
			r.LostCommits++
		} else {
			r.RolledBack += size
		}
		if t.commit.At != 0 && t.acked == never {
			r.Unanswered++
			if t.committed {
				r.Landed++
			}
		}
	}
	for _, counts := range c.bulkRuns {
		for _, n := range counts {
			r.Repeats += max(int(n)-1, 0)
		}
	}
	for _, j := range c.jobs {
		for i := 1; i < len(j.runs) && !j.sharesRow(); i++ {
			if earlier := j.runs[i-1]; earlier.start.N == j.runs[i].start.N && earlier.end.Outcome != history.Snoozed {
				r.Repeats++
			}
		}
	}
	return r
}

// Broken names the rules that were violated.
func (r Report) Broken() []string {
	return r.rulesWhere(func(f Finding) bool { return f.Violations > 0 })
}

// Idle names the rules that had nothing to look at.
func (r Report) Idle() []string {
	return r.rulesWhere(func(f Finding) bool { return f.Checked == 0 })
}

func (r Report) rulesWhere(match func(Finding) bool) (names []string) {
	for _, f := range r.Findings {
		if match(f) {
			names = append(names, f.Rule)
		}
	}
	return names
}

// String returns the report as it is printed.
func (r Report) String() string {
	var faults []string
	total := 0
	for name, n := range r.Faults {
		faults, total = append(faults, fmt.Sprintf("%s %d", name, n)), total+n
	}
	slices.Sort(faults)
	var b strings.Builder
	fmt.Fprintf(&b, "%d jobs committed, %d of them in bulk; %d rolled back\n", r.Jobs, r.Bulk, r.RolledBack)
	fmt.Fprintf(&b, "%d groups, %d lanes and %d keys\n", r.Groups, r.Lanes, r.Keys)
	fmt.Fprintf(&b, "%d faults: %s\n", total, strings.Join(faults, ", "))
	fmt.Fprintf(&b, "failovers lost %d answered commits, and the claims of %d runs\n", r.LostCommits, r.LostRuns)
	fmt.Fprintf(&b, "%d commits unanswered, of which %d took effect; %d runs repeated; %d jobs died of crashes\n\n",
		r.Unanswered, r.Landed, r.Repeats, r.Crashed)
	fmt.Fprintf(&b, "%-12s %9s %10s\n", "rule", "checked", "violations")
	for _, f := range r.Findings {
		fmt.Fprintf(&b, "%-12s %9d %10d  %s\n", f.Rule, f.Checked, f.Violations, f.Says)
		for _, example := range f.Examples {
			fmt.Fprintf(&b, "    %s\n", example)
		}
	}
	return b.String()
}

func (j *job) String() string { return fmt.Sprintf("job %d (ref %d)", j.ID, j.Ref) }

// violation describes a violation by a job.
func (j *job) violation(what string) func() string {
	return func() string { return fmt.Sprint(j, " ", what) }
}
