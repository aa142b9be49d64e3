package engine_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/planner"
)

var plain = planner.Stream{Task: "plain"}

func succeed(context.Context, *engine.Job) error { return nil }

func untilCanceled(ctx context.Context, _ *engine.Job) error {
	<-ctx.Done()
	return ctx.Err()
}

// simulate runs a test on a fake clock.
func simulate(t *testing.T, name string, test func(*testing.T, *memoryStore)) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		synctest.Test(t, func(t *testing.T) { test(t, newMemoryStore()) })
	})
}

func TestHandlerIsCanceledBeforeItsLeaseExpires(t *testing.T) {
	for name, c := range map[string]struct{ before, after fault }{
		"refused":              {after: fault{refuse: true}},
		"unanswered":           {after: fault{hang: true}},
		"slow, and then ended": {fault{replyDelay: 9 * time.Second}, fault{refuse: true}},
	} {
		simulate(t, name, func(t *testing.T, s *memoryStore) {
			s.add(plain, 1)
			s.breakCalls(c.before, "Renew")
			runs := make(chan context.Context, 100)
			s.start(t, 1, func(ctx context.Context, job *engine.Job) error {
				runs <- ctx
				return untilCanceled(ctx, job)
			}, plain.Task)
			run := <-runs
			time.Sleep(10 * lease)
			require.NoError(t, run.Err())

			s.breakCalls(c.after)
			<-run.Done()
			assert.ErrorIs(t, context.Cause(run), engine.ErrClaimLost)
			var left time.Duration
			s.locked(func() { left = time.Until(s.leases[1]) })
			assert.InDelta(t, 3, left.Seconds(), 0.1, "seconds of the lease are left to stop in")

			s.breakCalls(fault{})
			<-runs
			s.locked(func() { assert.NotContains(t, s.rows[0].outcomes, engine.Failed) })
		})
	}
}

func TestClaimThatArrivesAfterItsLeaseIsNotRun(t *testing.T) {
	simulate(t, "as after a suspension", func(t *testing.T, s *memoryStore) {
		s.add(plain, 1)
		s.breakCalls(fault{freeze: 2 * lease}, "Claim")
		var runs atomic.Int32
		s.start(t, 1, func(context.Context, *engine.Job) error { runs.Add(1); return nil }, plain.Task)
		time.Sleep(3 * lease)
		assert.Zero(t, runs.Load())
		s.breakCalls(fault{})
		time.Sleep(2 * lease)
		assert.EqualValues(t, 1, runs.Load())
	})
}

func TestLostRepliesLoseNoJobAndRepeatNoRun(t *testing.T) {
	for seed := range uint64(10) {
		simulate(t, fmt.Sprint("seed ", seed), func(t *testing.T, s *memoryStore) {
			random := rand.New(rand.NewPCG(seed, 0))
			s.script = func(string) fault { return fault{refuse: random.IntN(8) == 0, loseReply: random.IntN(8) == 0} }
			var runs [500]atomic.Int32
			s.add(plain, len(runs))
			for range 2 {
				s.start(t, 4, func(_ context.Context, job *engine.Job) error {
					runs[job.ID-1].Add(1)
					time.Sleep(time.Duration(job.ID%5) * time.Millisecond)
					return nil
				}, plain.Task)
			}
			time.Sleep(5 * time.Second)
			s.breakCalls(fault{})
			time.Sleep(lease + 5*time.Second)
			assert.Equal(t, len(runs), s.count(done))
			for i := range runs {
				require.EqualValues(t, 1, runs[i].Load(), "runs of job %d", i+1)
			}
			s.locked(func() { assert.Empty(t, s.leases) })
		})
	}
}

func TestWorkerClaimsAheadOnlyWhatItWillSoonStart(t *testing.T) {
	for _, jobTime := range []time.Duration{100 * time.Microsecond, 5 * time.Millisecond, 100 * time.Millisecond, time.Minute} {
		simulate(t, jobTime.String(), func(t *testing.T, s *memoryStore) {
			const concurrency = 4
			s.add(plain, 3000)
			var started atomic.Int64
			s.start(t, concurrency, func(ctx context.Context, _ *engine.Job) error {
				started.Add(1)
				engine.Sleep(ctx, jobTime)
				return nil
			}, plain.Task)
			soon := int(concurrency * 50 * time.Millisecond / jobTime)
			for range 200 {
				time.Sleep(min(3*jobTime, time.Second))
				synctest.Wait()
				waiting := s.count(func(r *row) bool { return !r.free() }) - int(started.Load())
				require.LessOrEqual(t, waiting, soon)
			}
			assert.Greater(t, int(started.Load()), int(min(600, 200*time.Second/jobTime))*concurrency*8/10, "its slots stay busy")
		})
	}
}

func TestWorkerGivesBackWhatItCannotStart(t *testing.T) {
	simulate(t, "when its jobs turn slow", func(t *testing.T, s *memoryStore) {
		s.add(plain, 3000)
		blocked := make(chan struct{}, 3000)
		s.start(t, 1, func(ctx context.Context, job *engine.Job) error {
			if job.ID < 1100 {
				return nil
			}
			blocked <- struct{}{}
			return untilCanceled(ctx, job)
		}, plain.Task)
		<-blocked
		time.Sleep(20 * time.Millisecond)
		require.Greater(t, s.count(claimed), 100, "it has claimed ahead")
		time.Sleep(50 * time.Millisecond)
		assert.Equal(t, 1, s.count(claimed))
	})
}

func TestJobsThatAreGivenBackAreNotOvertaken(t *testing.T) {
	simulate(t, "by the same worker's next claim", func(t *testing.T, s *memoryStore) {
		s.add(plain, 1000)
		s.breakCalls(fault{requestDelay: 10 * time.Millisecond}, "Settle")
		ran := make(chan int64, 1000)
		s.start(t, 1, func(_ context.Context, job *engine.Job) error {
			if ran <- job.ID; job.ID%100 == 0 {
				time.Sleep(55 * time.Millisecond)
			}
			return nil
		}, plain.Task)
		for id := range int64(1000) {
			require.Equal(t, id+1, <-ran)
		}
	})
}

func TestWorkerAtRestSendsAFewQueriesASecond(t *testing.T) {
	for name, c := range map[string]struct {
		jobs  int
		fault fault
		most  int
	}{"idle": {0, fault{}, 2}, "full": {10, fault{}, 4}, "in an outage": {10, fault{refuse: true}, 15}} {
		simulate(t, name, func(t *testing.T, s *memoryStore) {
			s.add(plain, c.jobs)
			s.start(t, 2, untilCanceled, plain.Task, "second", "third")
			time.Sleep(2 * time.Second)
			s.breakCalls(c.fault)
			s.locked(func() { clear(s.calls) })
			time.Sleep(time.Minute)
			s.locked(func() {
				total := 0
				for _, n := range s.calls {
					total += n
				}
				assert.LessOrEqual(t, total, 60*c.most, "%v in a minute", s.calls)
			})
		})
	}
}

func TestJobIsFoundWithinThePollIntervalOrSoonAfterAWakeUp(t *testing.T) {
	simulate(t, "by an idle worker", func(t *testing.T, s *memoryStore) {
		e := s.start(t, 1, succeed, plain.Task)
		for i, c := range []struct {
			wake               bool
			commitsAfter, wait time.Duration
		}{
			{false, 0, time.Second + 10*time.Millisecond},
			{true, 0, 10 * time.Millisecond},
			// These commits kept quiet, because the one that woke the worker was under way.
			{true, 5 * time.Millisecond, 20 * time.Millisecond},
			{true, 100 * time.Millisecond, 150 * time.Millisecond},
		} {
			time.Sleep(10*time.Second + 300*time.Millisecond)
			if c.wake {
				e.Wake("")
			}
			time.Sleep(c.commitsAfter)
			s.add(plain, 1)
			time.Sleep(c.wait)
			require.Equal(t, i+1, s.count(done), "%+v", c)
		}
	})
}

// addOrphan adds a job that a dead worker has just claimed.
func (s *memoryStore) addOrphan() {
	s.add(plain, 1)
	s.locked(func() { s.rows[0].lease, s.leases[-1] = -1, time.Now().Add(lease) })
}

func TestDeadWorkersJobRunsWithinAboutOneLease(t *testing.T) {
	simulate(t, "and no sooner", func(t *testing.T, s *memoryStore) {
		s.addOrphan()
		s.start(t, 1, succeed, plain.Task)
		time.Sleep(lease)
		assert.Zero(t, s.count(done))
		time.Sleep(lease / 8)
		assert.Equal(t, 1, s.count(done))
	})
	simulate(t, "even if that call is always slow", func(t *testing.T, s *memoryStore) {
		s.addOrphan()
		s.breakCalls(fault{replyDelay: 2 * time.Second}, "Rescue")
		s.start(t, 1, succeed, plain.Task)
		time.Sleep(2 * lease)
		assert.Equal(t, 1, s.count(done))
	})
}

func TestNothingIsRescuedRightAfterAnOutage(t *testing.T) {
	for name, outage := range map[string]fault{
		"calls fail": {refuse: true}, "calls hang": {hang: true}, "the process is frozen": {freeze: 2 * lease},
	} {
		simulate(t, name, func(t *testing.T, s *memoryStore) {
			s.addOrphan()
			s.start(t, 1, succeed, plain.Task)
			time.Sleep(5 * time.Second)
			s.breakCalls(outage)
			time.Sleep(2 * lease)
			s.breakCalls(fault{})
			time.Sleep(2 * time.Second)
			assert.Equal(t, 1, s.count(claimed), "its worker may yet come back")
			time.Sleep(lease)
			assert.Equal(t, 1, s.count(done))
		})
	}
	simulate(t, "the server has just started", func(t *testing.T, s *memoryStore) {
		s.addOrphan()
		time.Sleep(2 * lease)
		s.startedAt = time.Now()
		s.start(t, 1, succeed, plain.Task)
		time.Sleep(2 * time.Second)
		assert.Equal(t, 1, s.count(claimed))
		time.Sleep(lease / 6)
		assert.Equal(t, 1, s.count(done))
	})
}

func TestAnyBacklogRunsInOrder(t *testing.T) {
	for seed := range uint64(40) {
		simulate(t, fmt.Sprint("seed ", seed), func(t *testing.T, s *memoryStore) {
			random := rand.New(rand.NewPCG(seed, 0))
			tasks := []string{"a", "b", "c", "d", "e"}[:1+random.IntN(5)]
			priorities, groups := 1+random.Int64N(4), 1+random.IntN(5)
			for range 1 + random.IntN(60) {
				s.add(planner.Stream{
					Task: tasks[random.IntN(len(tasks))], Priority: random.Int64N(priorities) - 1, Group: fmt.Sprint(random.IntN(groups)),
				}, 1+random.IntN(1<<random.IntN(7)))
				time.Sleep(time.Duration(random.IntN(2)) * time.Second)
			}
			jobTime := []time.Duration{100 * time.Microsecond, 3 * time.Millisecond, 100 * time.Millisecond}[random.IntN(3)]
			ran := make(chan engine.Job, len(s.rows))
			s.start(t, 1, func(_ context.Context, job *engine.Job) error {
				ran <- engine.Job{Stream: job.Stream, Position: job.Position}
				time.Sleep(jobTime)
				return nil
			}, tasks...)

			order := make([]engine.Job, cap(ran))
			for i := range order {
				order[i] = <-ran
			}
			for i, job := range order[1:] {
				require.LessOrEqual(t, order[i].Priority, job.Priority, "run %d", i+1)
				sameTurn := func(j engine.Job) bool { return j.Priority == job.Priority && j.Group == job.Group }
				ahead := 0 // runs of this priority since this group's last
				for _, earlier := range slices.Backward(order[:i+1]) {
					if sameTurn(earlier) {
						require.Less(t, earlier.ID, job.ID, "run %d: a group's jobs run oldest first, whatever their task", i+1)
					}
					if sameTurn(earlier) || earlier.Priority != job.Priority {
						break
					}
					ahead++
				}
				// Within one claim, a group may miss turns.
				require.Less(t, ahead, 2*groups+int(25*time.Millisecond/jobTime), "run %d: groups take turns", i+1)
			}
		})
	}
}
