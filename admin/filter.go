package admin

import (
	"encoding/json"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/pgwork/pgwork"
)

// Filter selects the jobs that meet all of its conditions. A job meets a list if it matches any item.
// A nil list is no condition, and an empty one matches nothing.
//
// IDs, Tasks and States are served by indexes. The other conditions are checked job by job.
type Filter struct {
	IDs    []int64
	Tasks  []string
	States []pgwork.State
	// ErrorContains is looked for in the last error, in any letter case.
	ErrorContains string
	Lanes         []string
	Groups        []string
	Keys          []string
	// Meta holds pairs that must all be in the job's metadata.
	Meta map[string]string
	// CreatedSince and CreatedBefore bound when the job was enqueued. The first is inclusive.
	CreatedSince, CreatedBefore time.Time
}

// States returns every state, in the order of a job's life.
func States() []pgwork.State {
	return []pgwork.State{
		pgwork.StateScheduled, pgwork.StateBlocked, pgwork.StateReady, pgwork.StateRunning,
		pgwork.StateSucceeded, pgwork.StateDead, pgwork.StateCanceled,
	}
}

// IsZero reports whether the filter has no condition, and so matches every job.
func (f Filter) IsZero() bool {
	return f.IDs == nil && !f.indexed() && f.ErrorContains == "" && f.Lanes == nil && f.Groups == nil &&
		f.Keys == nil && len(f.Meta) == 0 && f.CreatedSince.IsZero() && f.CreatedBefore.IsZero()
}

func (f Filter) indexed() bool { return f.Tasks != nil || f.States != nil }

func (f Filter) allows(states ...pgwork.State) bool {
	return f.States == nil || slices.ContainsFunc(states, func(s pgwork.State) bool { return slices.Contains(f.States, s) })
}

// within narrows the filter to some states.
func (f Filter) within(states []pgwork.State) Filter {
	f.States = slices.DeleteFunc(slices.Clone(states), func(s pgwork.State) bool { return !f.allows(s) })
	return f
}

func (f Filter) check() error {
	for _, state := range f.States {
		if !slices.Contains(States(), state) {
			return invalid("%q is not a state: the states are %v", state, States())
		}
	}
	return checkText(slices.Concat(f.Tasks, f.Lanes, f.Groups, f.Keys, []string{f.ErrorContains},
		slices.Collect(maps.Keys(f.Meta)), slices.Collect(maps.Values(f.Meta)))...)
}

// span is a bounded part of the job table: a range of ids, or if ids is not nil, only those in it.
type span struct {
	ids          []int64
	after, until int64
}

func spanOf(ids []int64) span { return span{ids: append([]int64{}, ids...), until: math.MaxInt64} }

// args returns the parameters of matching.sql. The filter's IDs are left to the choice of spans.
func (f Filter) args(in span) args {
	a := args{
		"ids": in.ids, "after": in.after, "until": in.until,
		"tasks": f.Tasks, "lanes": f.Lanes, "groups": f.Groups, "keys": f.Keys,
	}
	if f.States != nil {
		states := make([]string, len(f.States))
		for i, state := range f.States {
			states[i] = string(state)
		}
		a["states"] = states
	}
	if len(f.Meta) > 0 {
		meta, _ := json.Marshal(f.Meta) // strings always marshal
		a["meta"] = string(meta)
	}
	if f.ErrorContains != "" {
		a["error"] = f.ErrorContains
	}
	if !f.CreatedSince.IsZero() {
		a["since"] = f.CreatedSince
	}
	if !f.CreatedBefore.IsZero() {
		a["before"] = f.CreatedBefore
	}
	return a
}
