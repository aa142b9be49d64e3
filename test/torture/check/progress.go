package check

import (
	"fmt"
	"time"

	"github.com/pgwork/pgwork/test/torture/history"
)

// ProgressBound is how long a canary may take from its commit until its outcome is stored, counting
// only the time in which a healthy worker has a free slot.
const ProgressBound = 10 * time.Second

// The workers' state is sampled at instants this far apart.
const sampleEvery = 50 * time.Millisecond

// sampleAt returns the number of the first sample at or after t.
func sampleAt(t history.Time) int64 {
	every := sampleEvery.Microseconds()
	return (int64(t) + every - 1) / every
}

// samples counts something at each sample.
type samples map[int64]int64

func (s samples) add(from, to history.Time) {
	for i := sampleAt(from); i < sampleAt(to); i++ {
		s[i]++
	}
}

func (c *Checker) progress(f *Finding) {
	available := c.available()
	stored := c.indexBy(history.Stored, byID)
	claims := groupBy(c.events[history.Claim], byID)
	for _, j := range c.jobs {
		if j.Task != history.Canary || !j.exists() || j.tx.acked == never {
			continue
		}
		from, to := j.tx.acked, c.calm()
		if e, ok := stored[j.ID]; ok {
			to = min(to, e.Then)
		}
		for _, claim := range claims[j.ID] {
			from = max(from, c.excusedUntil(claim))
		}
		var waited time.Duration
		for i := sampleAt(from); i < sampleAt(to); i++ {
			if available[i] {
				waited += sampleEvery
			}
		}
		f.holds(waited <= ProgressBound, func() string {
			return fmt.Sprintf("%v, of the group %q, took %v beside a free worker; it had started by then: %t", j, j.Group, waited, j.started() < to)
		})
	}
}

// excusedUntil returns the end of the first fault that met a claim's worker within a lease of it,
// or zero. The job may have been out of the other workers' reach until then.
func (c *Checker) excusedUntil(claim history.Event) (end history.Time) {
	for _, fault := range c.events[history.Fault] {
		if hits(fault, claim.Name) && fault.Then < claim.Claim.Add(history.Lease) && claim.Claim < fault.At && (end == 0 || fault.At < end) {
			end = fault.At
		}
	}
	return end
}

func hits(fault history.Event, node string) bool { return fault.Text == "" || fault.Text == node }

// available returns the samples at which some worker had a free slot and was healthy: awake, and
// clear of faults for a lease.
func (c *Checker) available() map[int64]bool {
	starts, stalls := groupBy(c.events[history.Start], byProcess), groupBy(c.events[history.Stall], byProcess)
	ends := c.indexBy(history.End, byRun)
	available := map[int64]bool{}
	for _, worker := range c.events[history.Worker] {
		replaced := c.calm()
		for _, next := range c.events[history.Worker] {
			if next.Name == worker.Name && next.At > worker.At {
				replaced = min(replaced, next.At)
			}
		}
		unhealthy, running := samples{}, samples{}
		for _, fault := range c.events[history.Fault] {
			if hits(fault, worker.Name) {
				unhealthy.add(max(fault.Then, worker.At), min(fault.At.Add(history.Lease), replaced))
			}
		}
		for _, stall := range stalls[worker.Process] {
			unhealthy.add(stall.Then, stall.At)
		}
		for _, start := range starts[worker.Process] {
			if end, ok := ends[start.Run]; ok {
				running.add(start.At, end.At)
			} else {
				running.add(start.At, replaced)
			}
		}
		for i := sampleAt(worker.At); i < sampleAt(replaced); i++ {
			available[i] = available[i] || unhealthy[i] == 0 && running[i] < worker.N
		}
	}
	return available
}
