package planner_test

import (
	"cmp"
	"fmt"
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
	limits   map[string]*planner.Limit // by task or group
	jobBytes int
	lastID   int64
	claims   time.Duration            // each takes a nanosecond
	served   map[string]time.Duration // by group, since the epoch
}

func newBacklog(batchSizes map[string]int) *backlog {
	return &backlog{Planner: planner.New(batchSizes, time.Second), jobs: map[planner.Stream][]planner.Position{}, jobBytes: 1, served: map[string]time.Duration{}}
}

func (b *backlog) add(task string, priority int64, group string, n int) {
	s := planner.Stream{Task: task, Priority: priority, Group: group}
	for range n {
		b.lastID++
		b.jobs[s] = append(b.jobs[s], planner.Position{DueAt: time.Unix(0, 0), ID: b.lastID})
	}
}

// survey lists every stream that isn't held. A group's turn is from when it was last served.
func (b *backlog) survey(at time.Time) planner.Survey {
	survey := b.Survey(planner.Scope{AllTasks: true}, planner.Demand{Slots: 10, Room: 10}, at, at)
	found := planner.Findings{JobDues: make([]time.Time, len(survey.Tasks))}
	for s, jobs := range b.jobs {
		switch {
		case len(jobs) == 0 || !slices.Contains(survey.Tasks, s.Task):
		case s.Group == "":
			found.Levels = append(found.Levels, planner.Level{Task: s.Task, Priority: s.Priority, Head: jobs[0]})
		default:
			turnAt := jobs[0].DueAt.Add(b.served[s.Group])
			found.Streams = append(found.Streams, planner.GroupStream{Stream: s, TurnAt: turnAt, From: jobs[0], Newest: survey.NewestToo && s.Group == "new"})
		}
	}
	slices.SortFunc(found.Streams, func(a, b planner.GroupStream) int {
		return cmp.Or(cmp.Compare(a.Priority, b.Priority), a.TurnAt.Compare(b.TurnAt), cmp.Compare(a.Group, b.Group))
	})
	b.Learn(survey, found, at, at)
	return survey
}

// claim returns the ids of one claim's jobs, in the order in which they would start.
func (b *backlog) claim(slots int, at time.Time) []int64 {
	b.claims++
	at = at.Add(b.claims)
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
		if results[i].Limit = cmp.Or(b.limits[pick.Task], b.limits[pick.Group]); results[i].Limit != nil {
			pick.Quota = 0
		}
		for _, job := range first(pick) {
			b.served[pick.Group] = at.Sub(job.DueAt)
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

func TestATaskThatALimitRefusedIsLeftAloneUntilItMayRun(t *testing.T) {
	b := newBacklog(twoTasks)
	b.add("a", 0, "", 10)
	b.limits = map[string]*planner.Limit{"a": {ByTask: true, TaskHeld: true, TaskWait: new(0.5)}}
	require.Empty(t, b.claim(5, now))
	b.limits = nil
	assert.WithinDuration(t, now.Add(500*time.Millisecond), b.NextWaitEnd(now), time.Microsecond)
	assert.Equal(t, []string{"b"}, b.survey(now).Tasks)
	assert.False(t, b.HasWork(planner.Demand{Slots: 5, Room: 5}, now.Add(400*time.Millisecond)))
	assert.True(t, b.HasWork(planner.Demand{Slots: 5, Room: 5}, now.Add(501*time.Millisecond)))
	assert.Len(t, b.claim(5, now.Add(501*time.Millisecond)), 5)
}

func TestNewWorkPassesALineOfGroupsThatTurnOutToBeHeld(t *testing.T) {
	b := newBacklog(twoTasks)
	b.limits = map[string]*planner.Limit{}
	for i := range 1000 {
		b.add("a", 0, fmt.Sprint(i), 1)
		b.limits[fmt.Sprint(i)] = &planner.Limit{GroupHeld: true}
	}
	b.add("a", 0, "new", 1)
	require.Empty(t, b.claim(5, now))
	assert.Equal(t, []int64{1001}, b.claim(5, now))
}

func TestOnlyTasksThatShowSignsOfWorkAreSurveyed(t *testing.T) {
	p := planner.New(map[string]int{"delayed": 1, "quiet": 1, "woken": 1}, time.Second)
	surveyed := func(after time.Duration) []string {
		return p.Survey(planner.Scope{}, planner.Demand{Slots: 1}, now.Add(after), now.Add(after)).Tasks
	}
	poll := p.Survey(planner.Scope{AllTasks: true}, planner.Demand{Slots: 1}, now, now)
	p.Learn(poll, planner.Findings{JobDues: []time.Time{now.Add(time.Minute), {}, {}}}, now, now)
	assert.Empty(t, surveyed(0))
	p.Wake("woken", now)
	assert.Equal(t, []string{"woken"}, surveyed(0))
	later := now.Add(2 * time.Second)
	p.Learn(p.Survey(planner.Scope{FromStart: true}, planner.Demand{Slots: 1}, later, later), planner.Findings{JobDues: []time.Time{{}}}, later, later)
	assert.Equal(t, []string{"delayed"}, surveyed(time.Minute))
}

func TestCursorsFollowClaimsAndGoBackForPromotedJobs(t *testing.T) {
	b := newBacklog(twoTasks)
	b.add("a", 0, "", 10)
	b.claim(4, now)
	cursor := func() planner.Position {
		return b.Survey(planner.Scope{}, planner.Demand{}, now, now).Cursors[0][0].Job
	}
	assert.EqualValues(t, 4, cursor().ID)
	b.Rewind("a", time.Unix(-5, 0))
	assert.Equal(t, planner.Position{DueAt: time.Unix(-5, 0)}, cursor())
}

func TestWokenTaskIsSurveyedUntilALookHasReadFromTheStart(t *testing.T) {
	p := planner.New(map[string]int{"a": 1}, time.Hour)
	look := func(fromStart bool, at time.Time) []string {
		s := p.Survey(planner.Scope{FromStart: fromStart}, planner.Demand{Slots: 1}, at, at)
		p.Learn(s, planner.Findings{JobDues: make([]time.Time, len(s.Tasks))}, at, at)
		return s.Tasks
	}
	p.Wake("a", now)
	assert.NotEmpty(t, look(false, now))
	later := now.Add(time.Minute) // the worker was busy, and the job may lie behind a cursor
	assert.NotEmpty(t, look(true, later))
	assert.Empty(t, look(true, later))
}
