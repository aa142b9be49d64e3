package check_test

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/pgwork/pgwork/test/torture/history"
)

// either returns what a story has when it is right, or when it is broken.
func either[T any](broken bool, right, wrong T) T {
	if broken {
		return wrong
	}
	return right
}

// overlapping tells of two jobs, the second of which starts as the first ends or, if broken, before.
func overlapping(j job, limits ...event) func(*story, bool) {
	return func(s *story, broken bool) {
		s.add(limits...)
		a, b := j, j
		a.Ref, b.Ref = 1, 2
		s.enqueue(1, a)
		s.enqueue(2, b) // at the same time, so either may come first
		s.run(2, 10, 20)
		s.run(1, either[int64](broken, 20, 19), 30)
	}
}

// waiting tells of a job that starts after another has failed and then succeeded or, if broken, in between.
func waiting(first, second job) func(*story, bool) {
	return func(s *story, broken bool) {
		first.Ref, second.Ref = 1, 2
		s.enqueue(1, first)
		s.enqueue(5, second)
		s.attempt(1, 1, 10, 20, history.Failed)
		s.attempt(1, 2, 30, 40, history.Succeeded)
		start := either[int64](broken, 41, 21)
		s.run(2, start, start+1)
	}
}

func ticking(wrong ...[2]int64) func(*story, bool) {
	return func(s *story, broken bool) {
		s.add(event{Kind: history.Schedule, Name: "s", Per: time.Second}, event{Kind: history.Calm, At: ms(3500)})
		for _, tick := range either(broken, [][2]int64{{1000, 1}, {2000, 2}, {2000, 2}, {3000, 3}}, wrong) {
			s.add(event{Kind: history.Tick, Name: "s", Then: ms(tick[0]), ID: tick[1]})
		}
	}
}

// Each story is told twice: as near to the mistake as a correct queue can come, and with the mistake.
var stories = []struct {
	rule, mistake string
	tell          func(s *story, broken bool)
}{
	{"durable", "an answered commit is gone", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.forget(either(broken, []history.Kind{history.Ledger, history.Ack}, []history.Kind{history.Ledger})...)
	}},
	{"durable", "a transaction commits unasked", func(s *story, broken bool) {
		s.enqueue(1)
		s.forget(either(broken, []history.Kind{history.Ack}, []history.Kind{history.Ack, history.Commit})...)
	}},
	{"finished", "a bulk job is lost", func(s *story, broken bool) { s.bulk(1, 3, 0, 1, 1, either[int64](broken, 2, 1)) }},
	{"finished", "a job whose commit got no reply is lost", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.forget(either(broken, []history.Kind{history.Ack, history.Ledger}, []history.Kind{history.Ack})...)
	}},
	{"finished", "a job is dropped after a crash", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.run(1, 10, 20)
		s.forget(history.End)
		if !broken {
			s.run(1, 15, 30)
		}
	}},
	{"finished", "what follows a job is lost", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Then: &job{Ref: 2}})
		s.run(1, 10, 20)
		s.run(either[int64](broken, 2, 1), 30, 40)
	}},
	{"finished", "an appended item is lost", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Key: "k", Mode: history.Append}, job{Ref: 2, Key: "k", Mode: history.Append})
		s.run(2, 10, 20)
		s.last(history.Start).Refs = either(broken, []int64{1, 2}, []int64{2})
	}},
	{"phantom", "a rolled-back job runs", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.run(1, 10, 20)
		s.forget(either(broken, []history.Kind{history.Ack}, []history.Kind{history.Ack, history.Ledger})...)
	}},
	{"phantom", "a rolled-back bulk job runs", func(s *story, broken bool) {
		s.bulk(1, 1, 0)
		s.forget(either(broken, []history.Kind{history.Ack}, []history.Kind{history.Ack, history.Ledger})...)
	}},
	{"phantom", "a job that nobody enqueued runs", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.run(1, 10, 20)
		s.run(either[int64](broken, 1, 2), 30, 40)
	}},
	{"phantom", "what follows a job is enqueued twice", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Then: &job{Ref: 2}})
		s.run(1, 10, 20)
		s.run(2, 30, 40)
		s.run(2, 50, 60)
		s.last(history.Start).ID = either[int64](broken, 2, 3)
	}},
	{"complete", "it takes effect twice", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Complete: true})
		s.completes(1, 10, 20)
		s.completes(1, 30, 40)
		if !broken {
			s.forget(history.Effect)
		}
	}},
	{"complete", "it takes no effect", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Complete: true})
		s.completes(1, 10, 20)
		if broken {
			s.forget(history.Effect)
		}
	}},
	{"exclusive", "a run that has lost its lease isn't canceled", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.run(1, 20, 30)
		s.run(1, 10, 40)
		s.last(history.End).Then = ms(either[int64](broken, 19, 21))
	}},
	{"exclusive", "two runs overlap, and neither was frozen", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.run(1, 10, 4000)
		s.run(1, 3000, 3010)
		s.add(event{Kind: history.Stall, Process: either[int64](broken, 10, 99), Then: ms(15), At: ms(4001)})
	}},
	{"attempts", "an interruption spends an attempt", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.attempt(1, 1, 10, 20, either(broken, history.Failed, history.Interrupted))
		s.attempt(1, 2, 30, 40, history.Succeeded)
	}},
	{"attempts", "a crash spends a bulk job's attempt", func(s *story, broken bool) {
		s.bulk(1, 1, 0)
		s.last(history.Bulk).N = either[int64](broken, 0, 1)
	}},
	{"due", "a delay is cut short", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Delay: time.Second})
		s.run(1, either[int64](broken, 1001, 1000), 2000)
	}},
	{"lane-overlap", "two jobs run at once", overlapping(job{Lane: "l"})},
	{"lane-order", "a retry loses its place", waiting(job{Lane: "l"}, job{Lane: "l"})},
	{"lane-order", "one transaction's jobs are swapped", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Lane: "l", Delay: either(broken, time.Millisecond, 0)}, job{Ref: 2, Lane: "l"})
		s.run(2, 10, 20)
		s.run(1, 30, 40)
	}},
	{"lane-order", "a job is passed over that crashes had not killed", func(s *story, broken bool) {
		waiting(job{Lane: "l"}, job{Lane: "l"})(s, true)
		s.add(event{Kind: history.Crashed, ID: either[int64](broken, 1, 2)})
	}},
	{"key-overlap", "a successor doesn't wait", overlapping(job{Key: "k", Mode: history.Debounce})},
	{"unique", "a key gets a second job", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Key: "k", Mode: history.Unique})
		s.run(1, 10, 20)
		s.enqueue(either[int64](broken, 19, 15), job{Ref: 2, Key: "k", Mode: history.Unique})
		s.run(2, 30, 40)
	}},
	{"unique", "an idempotency key is forgotten", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Key: "k", Mode: history.UniqueFor})
		s.run(1, 10, 20)
		s.enqueue(either[int64](broken, 3000, 2900), job{Ref: 2, Key: "k", Mode: history.UniqueFor})
		s.run(2, 3010, 3020)
	}},
	{"unique", "a job is dropped for one that never was", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Key: "k", Mode: history.Unique})
		s.enqueue(5, job{Ref: 2, Key: "k", Mode: history.Unique})
		s.last(history.Commit).Receipts[0] = history.Receipt{ID: either[int64](broken, 1, 9), Existing: true}
		s.run(1, 10, 20)
	}},
	{"debounce", "the older payload wins", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Key: "k", Mode: history.Debounce})
		s.enqueue(5, job{Ref: 2, Key: "k", Mode: history.Debounce})
		s.run(either[int64](broken, 2, 1), 10, 20)
	}},
	{"concurrency", "a task has one too many", overlapping(job{Task: "t"}, event{Kind: history.Limit, Name: "task:t", N: 1})},
	{"concurrency", "a group has one too many", overlapping(job{Group: "g:1"}, event{Kind: history.Limit, Name: "group:g:", N: 1})},
	{"rate", "a window has one claim too many", func(s *story, broken bool) {
		s.add(event{Kind: history.Limit, Name: "task:t", N: 2, Per: time.Second})
		for _, at := range []int64{0, 900, 1000, either[int64](broken, 1900, 1899)} {
			s.add(event{Kind: history.Claim, Name: "task:t", Then: ms(at)})
		}
	}},
	{"parents", "a child takes a failure for success", waiting(job{}, job{After: []int64{1}})},
	{"parents", "a child takes a failure for the end", waiting(job{}, job{AfterFinished: []int64{1}})},
	{"parents", "what follows a job comes first", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Then: &job{Ref: 2}})
		s.run(1, 10, 20)
		s.run(2, either[int64](broken, 21, 19), 30)
	}},
	{"steps", "a stored step runs again", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		for i, result := range []int64{1, either[int64](broken, 1, 2)} {
			s.run(1, 10+int64(i)*20, 20+int64(i)*20)
			s.add(event{Kind: history.Stepped, Run: s.serial, N: result})
		}
	}},
	{"ticks", "one is skipped", ticking([2]int64{1000, 1}, [2]int64{3000, 3})},
	{"ticks", "they stop", ticking([2]int64{1000, 1}, [2]int64{2000, 2})},
	{"ticks", "they never start", ticking()},
	{"ticks", "one makes two jobs", ticking([2]int64{2000, 1}, [2]int64{2000, 2}, [2]int64{3000, 3})},
	{"ticks", "one is off the beat", ticking([2]int64{2000, 1}, [2]int64{2500, 2}, [2]int64{3000, 3})},
	{"stranded", "a job stays although it succeeded", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.run(1, 10, 20)
		if broken {
			s.add(event{Kind: history.Row, ID: 1, Name: "running"})
		}
	}},
	{"stranded", "a job is canceled that nobody canceled", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.run(1, 10, 20)
		s.cancel(15, 1)
		s.forget(either(broken, []history.Kind{history.Ack}, []history.Kind{history.Ack, history.Ledger})...)
		s.add(event{Kind: history.Row, ID: 1, Name: "canceled"})
	}},
	{"stranded", "a dead job vanishes", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Doomed: true})
		s.attempt(1, 1, 10, 20, history.Failed)
		s.attempt(1, 2, 30, 40, history.Failed)
		if !broken {
			s.add(event{Kind: history.Row, ID: 1, Name: "dead", N: 2})
		}
	}},
	{"leftovers", "a lease remains", func(s *story, broken bool) {
		s.add(event{Kind: history.Leftover, Name: "leases", N: either[int64](broken, 0, 1)})
	}},
	{"trouble", "a worker meets a deadlock", func(s *story, broken bool) {
		s.add(event{Kind: either(broken, history.Fault, history.Trouble), Text: "deadlock detected"})
	}},
}

func TestEachRuleCatchesItsMistakeAndNothingElse(t *testing.T) {
	for _, tc := range stories {
		t.Run(tc.rule+"/"+tc.mistake, func(t *testing.T) {
			var right, broken story
			tc.tell(&right, false)
			tc.tell(&broken, true)
			for range 2 {
				assert.Empty(t, right.report().Broken(), right.report().String())
				assert.Equal(t, []string{tc.rule}, broken.report().Broken(), broken.report().String())
				slices.Reverse(right.events)
				slices.Reverse(broken.events)
			}
		})
	}
}

func TestEveryRuleHasABrokenHistory(t *testing.T) {
	var told []string
	for _, tc := range stories {
		told = append(told, tc.rule)
	}
	// With nothing to look at, every rule is idle.
	assert.Equal(t, new(story).report().Idle(), slices.Compact(told))
}
