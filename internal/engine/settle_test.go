package engine_test

import (
	"context"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/pgwork/pgwork/internal/engine"
)

func (s *memoryStore) lockRows(locked bool) {
	s.locked(func() {
		for _, r := range s.rows {
			r.locked = locked
		}
	})
}

func TestOutcomesThatArentStoredHoldBackClaims(t *testing.T) {
	for name, c := range map[string]struct {
		jobs, resultBytes, atMost int
		slow, locked              bool
	}{
		"large, and being stored": {jobs: 3000, resultBytes: 1 << 20, atMost: 64, slow: true},
		"large, and pending":      {jobs: 3000, resultBytes: 1 << 20, atMost: 64, locked: true},
		"small, and pending":      {jobs: 25000, resultBytes: 1, atMost: 20000, locked: true},
	} {
		simulate(t, name, func(t *testing.T, s *memoryStore) {
			concurrency := c.jobs / 100
			s.add(plain, c.jobs)
			if s.lockRows(c.locked); c.slow {
				s.breakCalls(fault{requestDelay: 5 * time.Second}, "Settle")
			}
			result := strings.Repeat("1", c.resultBytes)
			var ran atomic.Int64
			s.start(t, concurrency, func(_ context.Context, job *engine.Job) error {
				time.Sleep(20 * time.Millisecond)
				job.Outcome.Report = &engine.Report{Result: result}
				ran.Add(1)
				return nil
			}, plain.Task)
			time.Sleep(4 * time.Second)
			assert.InDelta(t, c.atMost, ran.Load(), float64(3*concurrency), "beyond the limit, only what was claimed by then")

			s.lockRows(false)
			s.breakCalls(fault{})
			time.Sleep(10 * time.Second)
			assert.Equal(t, c.jobs, s.count(done))
		})
	}
}

func TestLeaseIsClosedWhenItsLastOutcomesAreStoredSideBySide(t *testing.T) {
	simulate(t, "one of them after a lock", func(t *testing.T, s *memoryStore) {
		s.add(plain, 2)
		s.lockRows(true)
		s.breakCalls(fault{replyDelay: time.Second}, "Settle")
		s.start(t, 2, func(_ context.Context, job *engine.Job) error {
			time.Sleep(time.Duration(job.ID-1) * 1500 * time.Millisecond)
			return nil
		}, plain.Task)
		time.Sleep(500 * time.Millisecond)
		s.lockRows(false)
		time.Sleep(4 * time.Second)
		assert.Equal(t, 2, s.count(done))
		s.locked(func() {
			assert.EqualValues(t, 1, s.lastLease)
			assert.Empty(t, s.leases)
		})
	})
}
