package planner_test

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/internal/planner"
)

var now = time.Unix(1000, 0)

// backlog stands in for the database. A job's id is also its age: lower is older.
type backlog struct {
	*planner.Planner
	jobs     map[planner.Stream][]planner.Position
	limits   map[string]*planner.Limit // by group
	jobBytes int
	lastID   int64
}

func newBacklog(batchSizes map[string]int) *backlog {
	return &backlog{Planner: planner.New(batchSizes, time.Second), jobs: map[planner.Stream][]planner.Position{}, jobBytes: 1}
}

func (b *backlog) add(task string, priority int64, group string, n int) {
	s := planner.Stream{Task: task, Priority: priority, Group: group}
	for range n {
		b.lastID++
		b.jobs[s] = append(b.jobs[s], planner.Position{DueAt: time.Unix(0, 0), ID: b.lastID})
	}
}

func compare(a, b planner.Stream) int {
	return cmp.Or(cmp.Compare(a.Priority, b.Priority), cmp.Compare(a.Group, b.Group))
}

func (b *backlog) survey(at time.Time) {
	survey := b.Survey(true, at)
	var heads []planner.Head
	for _, after := range survey.After {
		listed := 0
		for _, s := range slices.SortedFunc(maps.Keys(b.jobs), compare) {
			if s.Task == after.Task && compare(s, after) > 0 && len(b.jobs[s]) > 0 && listed < survey.Page {
				heads, listed = append(heads, planner.Head{Stream: s, Position: b.jobs[s][0]}), listed+1
			}
		}
	}
	b.Learn(survey, heads, at)
}

// claim returns the ids of one claim's jobs, in the order in which they would start.
func (b *backlog) claim(slots int, at time.Time) []int64 {
	b.survey(at)
	plan := b.Plan(planner.Demand{Slots: slots, Room: slots}, at)
	if plan == nil {
		return nil
	}
	first := func(p planner.Pick) []planner.Position { return b.jobs[p.Stream][:min(p.Quota, len(b.jobs[p.Stream]))] }
	if picks, total := plan.Peek(); picks != nil {
		seen, left := make([][]planner.Position, len(picks)), total
		for i, pick := range picks {
			pick.Quota = min(pick.Quota, left)
			seen[i] = first(pick)
			left -= len(seen[i])
		}
		plan.Share(seen, total)
	}
	claim := plan.Claim()
	results, yielded := make([]planner.Result, len(claim.Picks)), make([][]int64, len(claim.Picks))
	for i, pick := range claim.Picks {
		if results[i].Limit = b.limits[pick.Group]; results[i].Limit != nil {
			pick.Quota = results[i].Limit.Granted
		}
		for _, job := range first(pick) {
			yielded[i], results[i].Last = append(yielded[i], job.ID), job
		}
		n := len(yielded[i])
		results[i].Jobs, results[i].Bytes, b.jobs[pick.Stream] = n, n*b.jobBytes, b.jobs[pick.Stream][n:]
	}
	plan.Record(results, at, at)
	return planner.InOrder(claim, yielded)
}

var twoTasks = map[string]int{"a": 1, "b": 1}

func TestBetterPrioritiesGoFirst(t *testing.T) {
	b := newBacklog(twoTasks)
	b.add("a", 1, "", 3)
	b.add("b", -1, "", 2)
	assert.Equal(t, []int64{4, 5, 1}, b.claim(3, now))
}

func TestAGroupsJobsGoOldestFirstAcrossTasks(t *testing.T) {
	b := newBacklog(twoTasks)
	b.add("b", 0, "g", 1)
	b.add("a", 0, "g", 2)
	b.add("b", 0, "g", 1)
	assert.Equal(t, []int64{1, 2, 3, 4}, b.claim(10, now))
}

func TestGroupsTakeTurnsWithinAClaimAndAcrossClaims(t *testing.T) {
	b := newBacklog(twoTasks)
	for _, group := range []string{"", "g", "h"} {
		b.add("a", 0, group, 10)
	}
	assert.Equal(t, []int64{1, 11, 21, 2, 12, 22}, b.claim(6, now))
	for _, want := range []int64{3, 13, 23, 4} {
		assert.Equal(t, []int64{want}, b.claim(1, now))
	}
}

func TestABatchTakesOneSlot(t *testing.T) {
	b := newBacklog(map[string]int{"a": 50})
	b.add("a", 0, "", 500)
	assert.Len(t, b.claim(2, now), 100)
}

func TestClaimsShrinkToFitLargeJobsAndAfterAFailure(t *testing.T) {
	b := newBacklog(twoTasks)
	b.add("a", 0, "", 100)
	b.jobBytes = planner.MaxBytes / 4
	b.claim(10, now)
	assert.Len(t, b.claim(10, now), 5)
	b.ClaimFailed()
	assert.Len(t, b.claim(10, now), 1)
}

func TestAGroupThatALimitRefusedIsLeftAloneUntilItMayRun(t *testing.T) {
	b := newBacklog(twoTasks)
	b.add("a", 0, "g", 10)
	b.limits = map[string]*planner.Limit{"g": {Spent: "group", Wait: 0.5}}
	require.Empty(t, b.claim(5, now))
	b.limits = nil
	assert.Equal(t, now.Add(500*time.Millisecond), b.NextWaitEnd(now))
	assert.Empty(t, b.claim(5, now.Add(400*time.Millisecond)))
	assert.Len(t, b.claim(5, now.Add(500*time.Millisecond)), 5)
}

func TestStreamsBeyondOnePageAreAllServed(t *testing.T) {
	b := newBacklog(twoTasks)
	for i := range 1200 {
		b.add("a", 0, fmt.Sprint(i), 1)
	}
	var ran []int64
	for range 20 {
		ran = append(ran, b.claim(200, now)...)
	}
	assert.Len(t, ran, 1200)
}
