package check

import (
	"fmt"

	"github.com/pgwork/pgwork/test/torture/history"
)

// An asynchronous failover loses the old primary's last commits. The checker allows for that here:
//   - A transaction or a step may be gone, if it was committed while the standby was behind.
//   - A run whose claim is gone is left out of the history. Its job must run again if it still
//     exists, and the id, which may since have been issued again, counts for nothing.
//   - A lease may end early, since its last renewals are gone.

// lossDuring returns the loss that may have taken a commit that was made within a span, if any.
func (c *Checker) lossDuring(from, to history.Time) (history.Event, bool) {
	for _, loss := range c.events[history.Loss] {
		if loss.Then <= to && from <= loss.At {
			return loss, true
		}
	}
	return history.Event{}, false
}

// maybeLost reports whether t may have committed, although the ledger doesn't have it.
func (c *Checker) maybeLost(t *tx) bool {
	if t.committed || t.commit.At == 0 {
		return false
	}
	// A network may hold a commit back, but not for longer than this.
	_, ok := c.lossDuring(t.commit.At, min(t.acked, t.commit.At.Add(history.LongestFault)))
	return ok
}

// allowForLoss applies to a run whose claim lasted. If it was live a lease after the failover, it
// had been renewed since, and so was never without its lease.
func (c *Checker) allowForLoss(r *run, stepped history.Time) {
	for _, loss := range c.events[history.Loss] {
		if r.claim.Claim > loss.At {
			continue
		}
		if r.held <= loss.At.Add(history.Lease) {
			r.held = min(r.held, loss.At)
		}
		if stepped >= loss.Then {
			r.step = 0
		}
	}
}

// fenced wants a run whose claim is gone to be canceled within a lease. The other rules see to it
// that its step, its Complete and its outcome changed nothing.
func (c *Checker) fenced(f *Finding) {
	for _, r := range c.lostRuns {
		if loss, ok := c.lossDuring(r.start.Claim, r.start.At); ok {
			f.holds(r.held <= loss.At.Add(history.Lease), func() string {
				return fmt.Sprintf("run %d was live for over a lease after the failover that lost its claim", r.start.Run)
			})
		}
	}
}
