package planner

import (
	"cmp"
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
	// maxEmptied is how many emptied streams keep their cursors.
	maxEmptied = 32
)

// stream is what a worker knows of a [Stream].
type stream struct {
	Stream
	batchSize int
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

// Paging reports whether some task has more streams than have been listed.
func (p *Planner) Paging() bool { return len(p.unlisted) > 0 }

// WantsPage reports whether a survey would list another page of streams.
func (p *Planner) WantsPage(now time.Time) bool {
	return p.Paging() && len(p.Survey(false, now).After) > 0
}

// Survey asks for the next page of each task whose list matters and is unfinished. With restart,
// it asks for the first page of the others.
func (p *Planner) Survey(restart bool, now time.Time) Survey {
	s := Survey{Below: noPriority, Page: max(surveyPage/len(p.batchSizes), 16)}
	if restart {
		p.pruneWaits(now)
	}
	best, unserved := noPriority, 0
	if len(p.unlisted) > 0 {
		best, unserved = p.best(now)
	}
	for name := range p.batchSizes {
		last, paging := p.unlisted[name]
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

// UrgentSurvey asks only for streams better than those being served.
func (p *Planner) UrgentSurvey(now time.Time) Survey {
	s := Survey{Page: max(surveyPage/len(p.batchSizes), 16)}
	if s.Below, _ = p.best(now); s.Below != noPriority {
		for name := range p.batchSizes {
			s.After = append(s.After, beforeAll(name))
		}
	}
	return s
}

func beforeAll(task string) Stream { return Stream{Task: task, Priority: -noPriority - 1} }

// best returns the best priority that can be served, and how many of its streams never were.
func (p *Planner) best(now time.Time) (priority int64, unserved int) {
	priority = noPriority
	for _, t := range p.turns {
		if t.priority > priority {
			break
		}
		for _, s := range t.streams {
			if !p.waiting(s.Stream, now) {
				priority = t.priority
				if !s.served {
					unserved++
				}
			}
		}
	}
	return priority, unserved
}

// Learn takes in what a survey found, at a time on the database's clock.
func (p *Planner) Learn(asked Survey, heads []Head, dbNow time.Time) {
	if asked.Below == noPriority {
		for _, after := range asked.After {
			delete(p.unlisted, after.Task)
		}
	}
	listed := map[string]int{}
	for _, head := range heads {
		if listed[head.Task]++; listed[head.Task] == asked.Page {
			p.unlisted[head.Task] = head.Stream
		}
		p.add(head.Stream).moveTo(head.Position, dbNow)
	}
	p.sort()
}

// Revive lists recently emptied streams again, to be tried from their cursors. It stands in for a
// survey when dead rows have made those slow.
func (p *Planner) Revive() {
	for _, s := range slices.Clone(p.emptied) {
		p.add(s.Stream)
	}
	p.sort()
}

func (p *Planner) add(key Stream) *stream {
	s := p.streams[key]
	if s != nil {
		return s
	}
	if i := slices.IndexFunc(p.emptied, func(s *stream) bool { return s.Stream == key }); i >= 0 {
		s = p.emptied[i]
		s.gone = false
		p.emptied = slices.Delete(p.emptied, i, i+1)
	} else {
		s = &stream{Stream: key, batchSize: p.batchSizes[key.Task]}
	}
	p.streams[key] = s
	t := p.byKey[turnKey{key.Priority, key.Group}]
	if t == nil {
		t = &turn{turnKey: turnKey{key.Priority, key.Group}}
		p.byKey[t.turnKey] = t
		p.turns = append(p.turns, t)
	}
	t.streams = append(t.streams, s)
	return s
}

func (s *stream) moveTo(to Position, dbNow time.Time) {
	if lagging := (Position{DueAt: dbNow.Add(-cursorLag)}); to.Compare(lagging) > 0 {
		to = lagging
	}
	s.cursor = to
}

func (p *Planner) sort() {
	byPriority := func(a, b *turn) int { return cmp.Compare(a.priority, b.priority) }
	if !slices.IsSortedFunc(p.turns, byPriority) {
		slices.SortStableFunc(p.turns, byPriority)
	}
}

// remove drops a stream, which takes effect at the next rotate.
func (p *Planner) remove(s *stream) {
	s.gone = true
	delete(p.streams, s.Stream)
	if len(p.emptied) == maxEmptied {
		p.emptied = slices.Delete(p.emptied, 0, 1)
	}
	p.emptied = append(p.emptied, s)
}

// rotate drops the streams that are gone from the turns that a claim considered, and sends those
// that it served to the back of their priority.
func (p *Planner) rotate(considered []*turn) {
	for _, t := range considered {
		t.streams = slices.DeleteFunc(t.streams, func(s *stream) bool { return s.gone })
		if len(t.streams) == 0 {
			delete(p.byKey, t.turnKey)
		}
	}
	var served []*turn
	kept := p.turns[:0]
	for _, t := range p.turns {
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
	clear(p.turns[len(kept):])
	p.turns = kept
}
