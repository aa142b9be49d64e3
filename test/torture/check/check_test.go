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
func overlapping(j job, limitedToOne ...string) func(*story, bool) {
	return func(s *story, broken bool) {
		for _, name := range limitedToOne {
			s.limit(0, name, history.Rule{Concurrency: 1})
		}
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
			s.claim(tick[1], tick[0])
			s.add(event{Kind: history.Tick, Name: "s", Then: ms(tick[0]), ID: tick[1], Claim: ms(tick[0])})
		}
	}
}

// canary tells of one that is committed at 100 ms beside the worker "a", which has one slot, and
// that runs at one time and has its outcome stored at another.
func (s *story) canary(runs, stored int64) {
	s.add(event{Kind: history.Worker, Name: "a", Process: 7, N: 1}, event{Kind: history.Calm, At: ms(60_000)})
	s.enqueue(98, job{Ref: 1, Task: history.Canary})
	s.run(1, runs, runs+1)
	s.add(event{Kind: history.Stored, ID: 1, Then: ms(stored)})
}

// excused tells of a canary that takes 15 s, and of an event that excuses that or, if broken, doesn't.
func excused(right, wrong event) func(*story, bool) {
	return func(s *story, broken bool) {
		s.canary(15_000, 15_100)
		s.add(either(broken, right, wrong))
	}
}

func fault(node string, from, to int64) event {
	return event{Kind: history.Fault, Text: node, Then: ms(from), At: ms(to)}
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
	{"durable", "a failover loses a commit that the standby had", func(s *story, broken bool) {
		s.enqueue(10, job{Ref: 1})
		s.forget(history.Ledger)
		s.lose(either[int64](broken, 12, 13), 100)
	}},
	{"durable", "a commit is gone that came after a failover", func(s *story, broken bool) {
		s.bulk(either[int64](broken, 99, 100), 1)
		s.forget(history.Ledger)
		s.lose(10, 100)
	}},
	{"durable", "a claim is gone that no failover lost", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.lostRun(1, either[int64](broken, 100, 101), 110)
		s.lose(10, 100)
		s.run(1, 105, 120)
	}},
	{"finished", "a job runs only under a claim that was lost", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.lostRun(1, 20, 30)
		s.lose(10, 100)
		if !broken {
			s.run(1, 200, 210)
		}
	}},
	{"finished", "a lost job's outcome settles the next job with its id", func(s *story, broken bool) {
		s.enqueue(20, job{Ref: 1})
		s.forget(history.Ledger)
		s.lostRun(1, 30, 300)
		s.lose(10, 100)
		s.enqueue(200, job{Ref: 2})
		s.last(history.Commit).Receipts[0].ID = 1
		if !broken {
			s.run(2, 210, 220)
			s.last(history.Start).ID, s.last(history.Claim).ID = 1, 1
		}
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
		id := either[int64](broken, 2, 3)
		s.last(history.Start).ID, s.last(history.Claim).ID = id, id
	}},
	{"complete", "it takes effect twice", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Complete: true})
		s.completes(1, 10, 20)
		s.completes(1, 30, 40)
		if !broken {
			s.forget(history.Effect)
		}
	}},
	{"complete", "it takes effect under a claim that was lost", func(s *story, broken bool) {
		s.enqueue(20, job{Ref: 1, Complete: true})
		s.forget(history.Ledger)
		s.completes(1, 30, 200)
		s.forget(either(broken, []history.Kind{history.Claim, history.Effect}, []history.Kind{history.Claim})...)
		s.lose(10, 100)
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
	{"exclusive", "a run that was renewed after a failover has company", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.run(1, 5, either[int64](broken, 2100, 2101))
		s.lose(10, 100)
		s.run(1, 200, 210)
	}},
	{"fenced", "a run renews a lease that it no longer has", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.lostRun(1, 20, either[int64](broken, 2100, 2101))
		s.lose(10, 100)
		s.run(1, 200, 210)
	}},
	{"progress", "a canary starts late", func(s *story, broken bool) {
		s.canary(either[int64](broken, 10_090, 10_140), either[int64](broken, 10_100, 10_150))
	}},
	{"progress", "its outcome is stored late", func(s *story, broken bool) { s.canary(200, either[int64](broken, 10_100, 10_150)) }},
	{"progress", "its outcome is never stored", func(s *story, broken bool) {
		s.canary(200, 300)
		if broken {
			s.forget(history.Stored)
		}
	}},
	{"progress", "only another worker had a fault", excused(fault("a", 1000, 4000), fault("b", 1000, 4000))},
	{"progress", "an outage was too short to explain it", excused(fault("", 1000, 4000), fault("", 1000, 3900))},
	{"progress", "only another process stood still", excused(
		event{Kind: history.Stall, Process: 7, Then: ms(1000), At: ms(6000)},
		event{Kind: history.Stall, Process: 8, Then: ms(1000), At: ms(6000)})},
	{"progress", "the worker's slot was free", func(s *story, broken bool) {
		s.canary(15_000, 15_100)
		s.enqueue(1, job{Ref: 2})
		s.run(2, 1000, either[int64](broken, 6000, 5900))
		s.last(history.Start).Process = 7
	}},
	{"progress", "the worker that had a fault had not claimed it", func(s *story, broken bool) {
		s.canary(15_000, 15_100)
		s.claim(1, 200)
		s.last(history.Claim).Name = either(broken, "b", "c")
		s.add(fault("b", 300, 6000))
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
	{"debounce", "what follows a job is replaced by an older payload", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1, Then: &job{Ref: 2, Key: "k", Mode: history.Debounce}})
		s.run(1, 10, 20)
		s.enqueue(either[int64](broken, 8, 7), job{Ref: 3, Key: "k", Mode: history.Debounce})
		s.run(3, 30, 40)
	}},
	{"concurrency", "a task has one too many", overlapping(job{Task: "t"}, "task:t")},
	{"concurrency", "a group has one too many", overlapping(job{Group: "g:1"}, "group:g:*")},
	{"concurrency", "a new rule doesn't count what is running", func(s *story, broken bool) {
		overlapping(job{Task: "t"})(s, true)
		s.limit(0, "task:t", history.Rule{Concurrency: 2})
		s.limit(either[int64](broken, 18, 17), "task:t", history.Rule{Concurrency: 1})
	}},
	{"concurrency", "a rule is dropped before it is removed", func(s *story, broken bool) {
		overlapping(job{Task: "t"}, "task:t")(s, true)
		s.limit(either[int64](broken, 19, 20), "task:other", history.Rule{Concurrency: 1})
	}},
	{"concurrency", "a shorter pattern wins", func(s *story, broken bool) {
		overlapping(job{Group: "g:1"}, "group:g:*")(s, true)
		s.last(history.Limits).Rules[either(broken, "group:g:1", "group:g*")] = history.Rule{Concurrency: 2}
	}},
	{"rate", "a window has one claim too many", func(s *story, broken bool) {
		s.limit(0, "task:t", history.Rule{Rate: 2, Per: time.Second})
		s.enqueue(1, job{Ref: 1, Task: "t"})
		s.claim(1, 5) // given back
		for _, at := range []int64{10, 910, 1010, either[int64](broken, 1910, 1909)} {
			s.run(1, at, at+1)
		}
	}},
	{"rate", "a new rule is not obeyed", func(s *story, broken bool) {
		s.limit(either[int64](broken, 9, 8), "task:t", history.Rule{Rate: 1, Per: time.Second})
		s.enqueue(1, job{Ref: 1, Task: "t"})
		s.run(1, 10, 11)
		s.run(1, 20, 21)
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
	{"steps", "a step is gone that the standby had", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		for _, at := range []int64{10, 200} {
			s.run(1, at, at+10)
			s.add(event{Kind: history.Stepped, At: ms(at + 5), Run: s.serial, N: s.serial})
		}
		s.lose(either[int64](broken, 15, 16), 100)
	}},
	{"steps", "a step is stored under a claim that was lost", func(s *story, broken bool) {
		s.enqueue(1, job{Ref: 1})
		s.lostRun(1, 20, 150)
		s.lose(10, 100)
		s.run(1, 200, 210)
		s.add(event{Kind: history.Stepped, At: ms(205), Run: s.serial, N: either[int64](broken, 2, 1)})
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
