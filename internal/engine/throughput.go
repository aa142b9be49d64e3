package engine

import (
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

// aheadWindow is how much work a worker claims beyond its free slots.
const aheadWindow = 20 * time.Millisecond

// throughput measures how fast a worker gets through runs while it has any.
type throughput struct {
	runs      float64
	busy      time.Duration
	busySince time.Time     // zero while nothing runs
	claimTime time.Duration // what the last claim took
}

func (t *throughput) tally(now time.Time, running bool) {
	if !t.busySince.IsZero() {
		t.busy += max(now.Sub(t.busySince), 0)
	}
	t.busySince = time.Time{}
	if running {
		t.busySince = now
	}
	if t.busy > 2*aheadWindow {
		t.runs *= float64(aheadWindow) / float64(t.busy)
		t.busy = aheadWindow
	}
}

func (t *throughput) forget() { t.runs, t.busy = 0, 0 }

// ahead is how many runs the worker will start within aheadWindow, or 0 if a slot takes longer
// than that to come free. It grows with the evidence, and never leaps.
func (t *throughput) ahead(concurrency int) int {
	if ahead := int(min(t.within(aheadWindow), planner.MaxJobs)); ahead >= concurrency {
		return ahead
	}
	return 0
}

func (t *throughput) within(d time.Duration) float64 {
	return min(t.runs*float64(d)/float64(max(t.busy, 1)), 2*t.runs)
}

// lead is how many queued runs will have started by the time that a claim sent now is back.
func (t *throughput) lead(concurrency int) float64 {
	if t.ahead(concurrency) == 0 {
		return 0
	}
	return t.within(min(t.claimTime, aheadWindow))
}
