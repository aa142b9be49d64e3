package check_test

import (
	"slices"

	"github.com/pgwork/pgwork/test/torture/check"
	"github.com/pgwork/pgwork/test/torture/history"
)

type (
	event = history.Event
	job   = history.Job
)

// A story is a history written by hand. Its times are milliseconds, a job's id is its ref, and
// every run is in a process of its own, whose number is the time that it starts.
type story struct {
	events []event
	serial int64
}

func ms(n int64) history.Time { return history.Time(n * 1000) }

func (s *story) add(events ...event) { s.events = append(s.events, events...) }

// enqueue is a transaction that begins at a time, and is committed and answered within 2 ms.
// Its number is that time.
func (s *story) enqueue(at int64, jobs ...job) {
	commit := event{Kind: history.Commit, At: ms(at + 1), Tx: at}
	for _, j := range jobs {
		commit.Receipts = append(commit.Receipts, history.Receipt{ID: j.Ref})
	}
	s.add(event{Kind: history.Begin, At: ms(at), Tx: at, Jobs: jobs}, commit,
		event{Kind: history.Ack, At: ms(at + 2), Tx: at}, event{Kind: history.Ledger, Tx: at})
}

func (s *story) bulk(at, size int64, ran ...int64) {
	s.enqueue(at)
	s.last(history.Begin).N = size
	for _, i := range ran {
		s.add(event{Kind: history.Bulk, Refs: []int64{at*history.MaxBulk + i}})
	}
}

func (s *story) cancel(at, ref int64) {
	s.enqueue(at)
	s.last(history.Commit).Ref = ref
}

func (s *story) claim(id, at int64) {
	s.add(event{Kind: history.Claim, ID: id, Name: "a", Then: ms(at), Claim: ms(at)})
}

// limit replaces all rules with one, in a transaction that begins at a time and takes 1 ms.
func (s *story) limit(at int64, name string, rule history.Rule) {
	s.add(event{Kind: history.Limits, Then: ms(at), At: ms(at + 1), Rules: map[string]history.Rule{name: rule}})
}

// lose is a failover that may lose the commits within a span.
func (s *story) lose(from, to int64) { s.add(event{Kind: history.Loss, Then: ms(from), At: ms(to)}) }

// lostRun is a run whose claim is not in the database.
func (s *story) lostRun(ref, from, to int64) {
	s.run(ref, from, to)
	s.forget(history.Claim)
}

func (s *story) attempt(ref, n, from, to int64, outcome history.Outcome) {
	s.serial++
	s.claim(ref, from)
	s.add(event{Kind: history.Start, At: ms(from), Process: from, Run: s.serial, ID: ref, Claim: ms(from), Refs: []int64{ref}, N: n},
		event{Kind: history.End, At: ms(to), Run: s.serial, Then: ms(to), Outcome: outcome})
}

func (s *story) run(ref, from, to int64) { s.attempt(ref, 1, from, to, history.Succeeded) }

func (s *story) completes(ref, from, to int64) {
	s.attempt(ref, 1, from, to, history.Failed)
	s.add(event{Kind: history.Completing, At: ms(to), Run: s.serial}, event{Kind: history.Effect, Ref: ref})
}

func (s *story) last(kind history.Kind) *event { return &s.events[s.lastIndex(kind)] }

func (s *story) lastIndex(kind history.Kind) int {
	for i, e := range slices.Backward(s.events) {
		if e.Kind == kind {
			return i
		}
	}
	panic("the story has no " + kind)
}

// forget removes the last event of each kind.
func (s *story) forget(kinds ...history.Kind) {
	for _, kind := range kinds {
		i := s.lastIndex(kind)
		s.events = slices.Delete(s.events, i, i+1)
	}
}

func (s *story) report() check.Report {
	c := check.New()
	for _, e := range s.events {
		c.Add(e)
	}
	return c.Report()
}
