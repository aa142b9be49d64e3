package planner

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

const (
	// activeFor is how long, at least, a task stays in every survey after it was woken or had work.
	activeFor = time.Second
	// cursorLag keeps cursors behind the present, where most late commits land.
	cursorLag = 100 * time.Millisecond
	// maxTurns is how many groups or priorities share one claim.
	maxTurns = 256
	// maxIdleLevels is how many of a task's levels keep their cursors while they have no work.
	maxIdleLevels = 16
)

// level is the jobs of one task and priority. Its cursors say where to resume reading its stream with
// no group and its turns: past dead index entries and running jobs.
type level struct {
	job, turn Position
	workAt    time.Time // when it last had any
	servedAt  time.Time // when its stream with no group last had its turn
	taken     int       // from that stream, by the last claim
}

// Survey asks for the best levels of some tasks, and for the turns that are due in them.
type Survey struct {
	Tasks []string
	// Cursors are by priority, for each task.
	Cursors             [][]Cursor
	MaxLevels, MaxTurns int
	// NewestToo asks for a few of the latest turns as well.
	NewestToo bool
	// Guess is nil, or a claim of one pick. It is to be made at once, from the stream's first free job,
	// if that stream is all the work that the survey finds and no upkeep is due.
	Guess *Claim

	fromStartAt time.Time // when it was asked for, if it ignores the cursors
}

// Cursor says where to resume reading a level.
type Cursor struct {
	Priority  int64
	Job, Turn Position
}

// Findings answer a [Survey].
type Findings struct {
	Levels []Level
	// Streams are in the order of their turns, with a group's together.
	Streams []GroupStream
	// Horizon is a priority beyond which work may have been left out, or nil.
	Horizon *int64
	// JobDues says when the first delayed job of each surveyed task falls due.
	JobDues []time.Time
}

// Level is what a survey saw of one task and priority. A zero position is none.
type Level struct {
	Task     string
	Priority int64
	// Head is the first free job with no group. FirstTurn may lie in the future.
	Head, FirstTurn Position
}

// GroupStream is a stream whose group's turn has come.
type GroupStream struct {
	Stream
	TurnAt time.Time
	From   Position
	Newest bool
}

// Wake says that a task, or with "" any, may have new jobs.
func (p *Planner) Wake(name string, now time.Time) {
	activate := func(t *task) {
		if until := now.Add(activeFor); until.After(t.activeUntil) {
			t.activeUntil = until
		}
	}
	if t := p.tasks[name]; t != nil {
		activate(t)
	} else if name == "" {
		for _, t := range p.tasks {
			activate(t)
		}
	}
}

// Rewind says that jobs of a task have become ready that were due as early as a given time.
func (p *Planner) Rewind(name string, dueAt time.Time) {
	for _, l := range p.tasks[name].levels {
		if !dueAt.After(l.job.DueAt) {
			l.job = Position{DueAt: dueAt}
		}
	}
}

// Scope says how thorough a survey is.
type Scope struct {
	// AllTasks includes those that have shown no sign of work.
	AllTasks bool
	// FromStart ignores the cursors, and so finds what has landed behind them.
	FromStart bool
}

// Survey says what to look at.
func (p *Planner) Survey(scope Scope, want Demand, now, dbNow time.Time) Survey {
	p.mostRoom = max(p.mostRoom, want.Room)
	soon := want
	if want.Slots > want.Room { // quick jobs will have ended by the time of the claim
		soon = Demand{Slots: max(want.Slots, p.mostRoom+1), Room: p.mostRoom}
	}
	s := Survey{MaxTurns: max(p.turnsFor(soon), 4), NewestToo: p.passingOver, Guess: p.guess(want, now)}
	if p.passingOver {
		s.MaxTurns = maxTurns
	}
	if scope.FromStart {
		s.fromStartAt = now
	}
	for _, name := range p.names {
		t := p.tasks[name]
		if !t.allowed(want, now) {
			t.setAside, t.jobDue, t.turnDue = true, time.Time{}, time.Time{}
			continue
		}
		due := Earliest(t.jobDue, t.turnDue)
		if !scope.AllTasks && !t.hadWork && !t.setAside && t.activeUntil.IsZero() && (due.IsZero() || due.After(dbNow)) {
			continue
		}
		var cursors []Cursor
		if !scope.FromStart {
			for _, priority := range slices.Sorted(maps.Keys(t.levels)) {
				cursors = append(cursors, Cursor{priority, t.levels[priority].job, t.levels[priority].turn})
			}
		}
		s.Tasks, s.Cursors = append(s.Tasks, name), append(s.Cursors, cursors)
	}
	s.MaxLevels = max(min(want.Slots, maxTurns)/max(len(s.Tasks), 1), 8)
	return s
}

// Learn takes in what a survey found.
func (p *Planner) Learn(asked Survey, found Findings, now, dbNow time.Time) {
	for i, name := range asked.Tasks {
		t := p.tasks[name]
		t.jobDue, t.turnDue, t.hadWork, t.setAside = found.JobDues[i], time.Time{}, false, false
		if asked.fromStartAt.After(t.activeUntil) {
			t.activeUntil = time.Time{}
		}
	}
	p.turns = p.turns[:0]
	ungrouped := map[int64]*turn{}
	for _, seen := range found.Levels {
		t := p.tasks[seen.Task]
		l := t.levels[seen.Priority]
		if l == nil {
			l = &level{workAt: dbNow}
			t.levels[seen.Priority] = l
		}
		l.job, l.turn = lagging(seen.Head, dbNow), lagging(seen.FirstTurn, dbNow)
		hasHead, hasTurn := !seen.Head.DueAt.IsZero(), !seen.FirstTurn.DueAt.IsZero()
		if hasTurn && seen.FirstTurn.DueAt.After(dbNow) {
			t.turnDue, hasTurn = Earliest(t.turnDue, seen.FirstTurn.DueAt), false
		}
		if hasHead || hasTurn {
			l.workAt, t.hadWork = dbNow, true
			p.Wake(seen.Task, now)
		}
		if hasHead {
			p.addUngrouped(ungrouped, seen, l)
		}
	}
	var last *turn
	for _, seen := range found.Streams {
		if last == nil || last.priority != seen.Priority || last.group != seen.Group {
			last = &turn{priority: seen.Priority, group: seen.Group, at: seen.TurnAt, first: seen.Newest}
			p.turns = append(p.turns, last)
		}
		last.streams = append(last.streams, &stream{Stream: seen.Stream, task: p.tasks[seen.Task], from: seen.From})
	}
	if p.incomplete = found.Horizon != nil; p.incomplete {
		p.turns = slices.DeleteFunc(p.turns, func(t *turn) bool { return t.priority > *found.Horizon })
	}
	slices.SortStableFunc(p.turns, func(a, b *turn) int {
		return cmp.Or(cmp.Compare(a.priority, b.priority), cmp.Compare(a.rank(), b.rank()), a.at.Compare(b.at))
	})
	for _, name := range asked.Tasks {
		p.tasks[name].forgetIdleLevels(dbNow)
	}
}

// addUngrouped gives the jobs with no group a turn among the groups: from when they last had one.
func (p *Planner) addUngrouped(byPriority map[int64]*turn, seen Level, l *level) {
	u := byPriority[seen.Priority]
	if u == nil {
		u = &turn{priority: seen.Priority, at: seen.Head.DueAt, first: p.passingOver}
		byPriority[seen.Priority], p.turns = u, append(p.turns, u)
	}
	if l.servedAt.After(u.servedAt) {
		u.servedAt = l.servedAt
	}
	if u.at = Earliest(u.at, seen.Head.DueAt); u.servedAt.After(u.at) {
		u.at = u.servedAt
	}
	u.streams = append(u.streams, &stream{
		Stream: Stream{Task: seen.Task, Priority: seen.Priority}, task: p.tasks[seen.Task], from: seen.Head, level: l,
	})
}

// lagging returns a position or, if that is zero or very recent, one a little before the present.
func lagging(p Position, dbNow time.Time) Position {
	if lag := (Position{DueAt: dbNow.Add(-cursorLag)}); p.DueAt.IsZero() || p.Compare(lag) > 0 {
		return lag
	}
	return p
}

func (t *task) forgetIdleLevels(dbNow time.Time) {
	if len(t.levels) <= maxIdleLevels {
		return
	}
	idle := slices.DeleteFunc(slices.Collect(maps.Keys(t.levels)), func(p int64) bool { return !t.levels[p].workAt.Before(dbNow) })
	slices.SortFunc(idle, func(a, b int64) int { return t.levels[b].workAt.Compare(t.levels[a].workAt) })
	for _, priority := range idle[min(len(idle), maxIdleLevels):] {
		delete(t.levels, priority)
	}
}

// NextJobDue returns when the first delayed job falls due, and the tasks that have one due by dbNow.
func (p *Planner) NextJobDue(dbNow time.Time) (first time.Time, dueTasks []string) {
	for _, name := range p.names {
		if due := p.tasks[name].jobDue; !due.IsZero() {
			if first = Earliest(first, due); !due.After(dbNow) {
				dueTasks = append(dueTasks, name)
			}
		}
	}
	return first, dueTasks
}

// NextTurnDue returns when the first turn that was put off comes, or zero.
func (p *Planner) NextTurnDue() (first time.Time) {
	for _, t := range p.tasks {
		first = Earliest(first, t.turnDue)
	}
	return first
}
