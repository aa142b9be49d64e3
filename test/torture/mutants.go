package torture

import (
	"fmt"
	"regexp"

	"github.com/pgwork/pgwork"
)

// Mutant is the queue with a mistake written into its schema, which a run should catch.
type Mutant struct {
	Name string
	// Rule is the checker's rule that should object.
	Rule string
	// Faults is how many faults a run needs for the mistake to show.
	Faults int
	// The first match of pattern within function gives way to replacement.
	function, pattern, replacement string
}

// Mutants are the mistakes, each of a kind that a queue could really make.
var Mutants = []Mutant{
	{"rescue-drops-jobs", "finished", 20, "rescue", `'crashed'::text`, `'succeeded'::text`},
	{"crash-spends-attempt", "attempts", 20, "release_jobs", `in \('succeeded', 'failed',`, `in ('crashed', 'succeeded', 'failed',`},
	{"complete-unfenced", "complete", 0, "complete_job", `return false;`, `return true;`},
	{"rescue-too-early", "exclusive", 0, "rescue", `l.expires_at < expired_before`,
		`l.expires_at < expired_before + case when l.id % 8 = 0 then interval '1.7 s' else '0' end`},
	{"delay-ignored", "due", 0, "requested_run_at", `interval '1 second'`, `interval '0.2 second'`},
	{"lane-never-busy", "lane-overlap", 0, "give_lanes", `j.lane_place <= coalesce`, `j.lane_place between 1 and coalesce`},
	{"retry-loses-place", "lane-order", 0, "release_jobs", `case when not l.ends then j.lane_place end`, `null`},
	{"successor-never-waits", "key-overlap", 0, "match_keys", `if waits_for is not null`, `if false`},
	{"unique-forgets", "unique", 0, "match_keys", `holder is not null or until > now`, `holder is not null`},
	{"debounce-drops-payload", "debounce", 0, "replace_jobs", `payload = r.payload,`, ``},
	{"limit-off-by-one", "concurrency", 0, "read_allowances", `r.concurrency - `, `r.concurrency + 1 - `},
	{"count-drifts", "concurrency", 0, "end_usage", `-n.jobs`, `-2 * n.jobs`},
	{"turn-lost", "progress", 0, "add_turns", `t.task is not null`, `t.task is not null and hashtext(t.group_name) % 5 <> 0`},
	{"rule-change-wakes-nobody", "finished", 0, "apply_limit_changes", `perform resume_turns\(groups\);`, ``},
	{"renewal-unfenced", "fenced", 14, "renew_leases", `known :=`, `renewed := lease_ids; lost := null; known :=`},
	{"lease-closed-on-trust", "stranded", 14, "settle_jobs", `c.claimed_at between`, `true or c.claimed_at between`},
	{"rate-window-short", "rate", 0, "rate_window", `per \+ least`, `per * 0.5 - least`},
	{"first-parent-frees", "parents", 0, "free_children", `not exists \(select from edge e where e.child = j.id offset 0\)`, `true`},
	{"retry-forgets-steps", "steps", 0, "release_jobs", `marked := clean_up_after`,
		`delete from step s where s.job_id = any (released); marked := clean_up_after`},
	{"tick-fired-twice", "ticks", 20, "fire_schedules", ` and l.revision = u.revision`, ``},
	{"then-enqueued-twice", "phantom", 0, "complete_job", `if cardinality\(then_tasks\) > 0 then`,
		`if cardinality(then_tasks) > 0 then perform enqueue(then_tasks, then_payloads, then_options);`},
	{"locked-head-forgotten", "stranded", 20, "advance", `give_lanes\(lanes, rejoined\)`, `(give_lanes(lanes, rejoined))[:0]`},
	{"locked-key-forgotten", "leftovers", 0, "drop_keys", `keys => later.keys, key_tasks => later.tasks`, `keys => null`},
}

// schema returns the queue's schema, with the mistake if m is not nil.
func (m *Mutant) schema() (string, error) {
	sql, err := pgwork.MigrationSQL("")
	if err != nil || m == nil {
		return sql, err
	}
	function := regexp.MustCompile(`(?s)create or replace function ` + m.function + `\(.*?\$\$;`).FindStringIndex(sql)
	if function == nil {
		return "", fmt.Errorf("mutant %s: the schema has no function %s", m.Name, m.function)
	}
	match := regexp.MustCompile(m.pattern).FindStringIndex(sql[function[0]:function[1]])
	if match == nil {
		return "", fmt.Errorf("mutant %s: %s no longer contains %s", m.Name, m.function, m.pattern)
	}
	return sql[:function[0]+match[0]] + m.replacement + sql[function[0]+match[1]:], nil
}
