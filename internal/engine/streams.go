package engine

import (
	"cmp"
	"math"
	"slices"
	"time"
)

const (
	// cursorLag keeps cursors behind the present, where most late commits land.
	cursorLag = 100 * time.Millisecond
	// surveyPage is about how many streams one survey lists.
	surveyPage = 1000
	// maxStreams bounds memory. Beyond it a stream is forgotten once it has had its turn.
	maxStreams = 20_000
	// maxDrained is how many emptied streams keep their cursors.
	maxDrained = 32
	// noPriority is worse than any job's.
	noPriority int64 = math.MaxInt32 + 1
)

// stream is what a worker knows of a [Stream]. All of it is a hint, which the next survey corrects.
type stream struct {
	Stream
	task *Task
	// cursor is where the next claim starts, past the dead index entries of earlier ones.
	cursor  Position
	taken   int // by the last claim that considered it
	served  bool
	limited bool
	gone    bool
}

// turn is one group at one priority: what takes turns with the others.
type turn struct {
	turnKey
	streams []*stream
	served  bool
}

type turnKey struct {
	priority int64
	group    string
}

// directory lists the streams that have jobs, in the order in which they are to be served.
type directory struct {
	tasks   map[string]*Task
	streams map[Stream]*stream
	byKey   map[turnKey]*turn
	turns   []*turn // by priority; within one, the longest unserved first
	drained []*stream
	// unlisted holds, for each task whose survey filled its page, the last stream listed.
	unlisted map[string]Stream
	holds    holds
}

func newDirectory(tasks map[string]*Task) *directory {
	return &directory{
		tasks: tasks, streams: map[Stream]*stream{}, byKey: map[turnKey]*turn{},
		unlisted: map[string]Stream{}, holds: holds{},
	}
}

func (d *directory) empty() bool { return len(d.turns)+len(d.unlisted)+len(d.holds) == 0 }

// survey asks for the next page of each task whose list matters and is unfinished. With restart,
// it asks for the first page of the others.
func (d *directory) survey(restart bool, now time.Time) Survey {
	s := Survey{Below: noPriority, Page: max(surveyPage/len(d.tasks), 16)}
	best, unserved := noPriority, 0
	if len(d.unlisted) > 0 {
		best, unserved = d.best(now)
	}
	for name := range d.tasks {
		last, paging := d.unlisted[name]
		switch {
		case paging && last.Priority <= best:
			if unserved < 2*surveyPage || last.Priority < best {
				s.After = append(s.After, last)
			}
		case restart:
			s.After = append(s.After, beforeAll(name))
		}
	}
	return s
}

// urgentSurvey asks only for streams better than those being served.
func (d *directory) urgentSurvey(now time.Time) Survey {
	s := Survey{Page: max(surveyPage/len(d.tasks), 16)}
	if s.Below, _ = d.best(now); s.Below != noPriority {
		for name := range d.tasks {
			s.After = append(s.After, beforeAll(name))
		}
	}
	return s
}

func beforeAll(task string) Stream { return Stream{Task: task, Priority: -noPriority - 1} }

// best returns the best priority that can be served, and how many of its streams never were.
func (d *directory) best(now time.Time) (priority int64, unserved int) {
	priority = noPriority
	for _, t := range d.turns {
		if t.priority > priority {
			break
		}
		for _, s := range t.streams {
			if !d.holds.has(s.Stream, now) {
				priority = t.priority
				if !s.served {
					unserved++
				}
			}
		}
	}
	return priority, unserved
}

// learn takes in what a survey found.
func (d *directory) learn(asked Survey, found Outlook) {
	if asked.Below == noPriority {
		for _, after := range asked.After {
			delete(d.unlisted, after.Task)
		}
	}
	listed := map[string]int{}
	for _, head := range found.Heads {
		if listed[head.Task]++; listed[head.Task] == asked.Page {
			d.unlisted[head.Task] = head.Stream
		}
		d.add(head.Stream).moveTo(head.Position, found.Now)
	}
	d.sort()
}

// revive lists recently emptied streams again, to be tried from their cursors. It stands in for a
// survey when dead rows have made those slow.
func (d *directory) revive() {
	for _, s := range slices.Clone(d.drained) {
		d.add(s.Stream)
	}
	d.sort()
}

func (d *directory) add(key Stream) *stream {
	s := d.streams[key]
	if s != nil {
		return s
	}
	if i := slices.IndexFunc(d.drained, func(s *stream) bool { return s.Stream == key }); i >= 0 {
		s = d.drained[i]
		s.gone = false
		d.drained = slices.Delete(d.drained, i, i+1)
	} else {
		s = &stream{Stream: key, task: d.tasks[key.Task]}
	}
	d.streams[key] = s
	t := d.byKey[turnKey{key.Priority, key.Group}]
	if t == nil {
		t = &turn{turnKey: turnKey{key.Priority, key.Group}}
		d.byKey[t.turnKey] = t
		d.turns = append(d.turns, t)
	}
	t.streams = append(t.streams, s)
	return s
}

func (s *stream) moveTo(p Position, dbNow time.Time) {
	if lagging := (Position{DueAt: dbNow.Add(-cursorLag)}); p.Compare(lagging) > 0 {
		p = lagging
	}
	s.cursor = p
}

func (d *directory) sort() {
	byPriority := func(a, b *turn) int { return cmp.Compare(a.priority, b.priority) }
	if !slices.IsSortedFunc(d.turns, byPriority) {
		slices.SortStableFunc(d.turns, byPriority)
	}
}

// remove drops a stream, which takes effect at the next rotate.
func (d *directory) remove(s *stream) {
	s.gone = true
	delete(d.streams, s.Stream)
	if len(d.drained) == maxDrained {
		d.drained = slices.Delete(d.drained, 0, 1)
	}
	d.drained = append(d.drained, s)
}

// rotate drops the streams that are gone from the turns that a claim considered, and sends those
// that it served to the back of their priority.
func (d *directory) rotate(considered []*turn) {
	for _, t := range considered {
		t.streams = slices.DeleteFunc(t.streams, func(s *stream) bool { return s.gone })
		if len(t.streams) == 0 {
			delete(d.byKey, t.turnKey)
		}
	}
	var served []*turn
	kept := d.turns[:0]
	for _, t := range d.turns {
		if len(served) > 0 && served[0].priority != t.priority {
			kept, served = append(kept, served...), served[:0]
		}
		switch {
		case len(t.streams) == 0:
		case t.served:
			t.served = false
			served = append(served, t)
		default:
			kept = append(kept, t)
		}
	}
	kept = append(kept, served...)
	clear(d.turns[len(kept):])
	d.turns = kept
}
