package engine_test

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/planner"
)

var errNetwork = errors.New("the network failed")

// A fault is what the network does to one call. The zero value is nothing.
type fault struct {
	refuse, hang, loseReply  bool
	requestDelay, replyDelay time.Duration
	// freeze delays the reply past any deadline, as when the process is suspended.
	freeze time.Duration
}

// row is a job in a memoryStore.
type row struct {
	planner.Stream
	planner.Position
	lease    int64
	outcomes []engine.Kind
	done     bool
	locked   bool // Settle passes over it
}

// memoryStore keeps ready jobs and leases as the schema does, for use in a synctest bubble. Each call
// takes a millisecond.
type memoryStore struct {
	engine.Store // nil: ready jobs give no reason for the other calls

	mu        sync.Mutex
	rows      []*row // oldest first
	leases    map[int64]time.Time
	lastLease int64
	servedAt  map[planner.Stream]time.Time
	startedAt time.Time
	script    func(method string) fault
	calls     map[string]int
}

const lease = 30 * time.Second

func newMemoryStore() *memoryStore {
	return &memoryStore{servedAt: map[planner.Stream]time.Time{}, leases: map[int64]time.Time{}, calls: map[string]int{}, startedAt: time.Now().Add(-time.Hour)}
}

func (s *memoryStore) locked(fn func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	fn()
}

func (s *memoryStore) add(stream planner.Stream, n int) {
	s.locked(func() {
		for range n {
			s.rows = append(s.rows, &row{Stream: stream, Position: planner.Position{DueAt: time.Now(), ID: int64(len(s.rows) + 1)}})
		}
	})
}

// breakCalls applies a fault to the named methods, or to all. It replaces any earlier one.
func (s *memoryStore) breakCalls(f fault, methods ...string) {
	s.locked(func() {
		s.script = func(method string) fault {
			if len(methods) == 0 || slices.Contains(methods, method) {
				return f
			}
			return fault{}
		}
	})
}

func (s *memoryStore) count(matches func(*row) bool) (n int) {
	s.locked(func() {
		for _, r := range s.rows {
			if matches(r) {
				n++
			}
		}
	})
	return n
}

func claimed(r *row) bool { return r.lease != 0 }
func done(r *row) bool    { return r.done }

func (r *row) free() bool { return !claimed(r) && !done(r) }

func (s *memoryStore) call(ctx context.Context, method string, effect func()) error {
	var f fault
	s.locked(func() {
		if s.calls[method]++; s.script != nil {
			f = s.script(method)
		}
	})
	if f.hang {
		engine.Sleep(ctx, 10*time.Second) // the store gives up after that much silence
		return errNetwork
	}
	if !engine.Sleep(ctx, time.Millisecond+f.requestDelay) || f.refuse {
		return errNetwork
	}
	s.locked(effect)
	if !engine.Sleep(ctx, f.replyDelay) || f.loseReply {
		return errNetwork
	}
	time.Sleep(f.freeze)
	return nil
}

// Look ignores cursors and limits on its size. A group's turn is from when it was last served.
func (s *memoryStore) Look(ctx context.Context, survey planner.Survey, _ time.Time) (o engine.Outlook, err error) {
	err = s.call(ctx, "Look", func() {
		o.Now, o.JobDues = time.Now(), make([]time.Time, len(survey.Tasks))
		seen := map[planner.Stream]bool{}
		for _, r := range s.rows {
			if !r.free() || seen[r.Stream] || !slices.Contains(survey.Tasks, r.Task) {
				continue
			}
			seen[r.Stream] = true
			level := planner.Level{Task: r.Task, Priority: r.Priority, Head: r.Position}
			if r.Group != "" {
				level.Head, level.FirstTurn = planner.Position{}, r.Position
				o.Streams = append(o.Streams, planner.GroupStream{Stream: r.Stream, TurnAt: s.servedAt[turnOf(r.Stream)], From: r.Position})
			}
			o.Levels = append(o.Levels, level)
		}
		slices.SortFunc(o.Streams, func(a, b planner.GroupStream) int {
			return cmp.Or(cmp.Compare(a.Priority, b.Priority), a.TurnAt.Compare(b.TurnAt), cmp.Compare(a.Group, b.Group))
		})
	})
	return o, err
}

func turnOf(s planner.Stream) planner.Stream {
	return planner.Stream{Priority: s.Priority, Group: s.Group}
}

// pick returns the rows that each pick finds, total of them at most.
func (s *memoryStore) pick(picks []planner.Pick, total int) [][]*row {
	found := make([][]*row, len(picks))
	for i, p := range picks {
		for _, r := range s.rows {
			if total == 0 || len(found[i]) == p.Quota {
				break
			}
			if r.free() && r.Stream == p.Stream && r.Compare(p.From) >= 0 {
				found[i], total = append(found[i], r), total-1
			}
		}
	}
	return found
}

func (s *memoryStore) Peek(ctx context.Context, picks []planner.Pick, total int) ([][]planner.Position, error) {
	seen := make([][]planner.Position, len(picks))
	return seen, s.call(ctx, "Peek", func() {
		for i, rows := range s.pick(picks, total) {
			for _, r := range rows {
				seen[i] = append(seen[i], r.Position)
			}
		}
	})
}

func (s *memoryStore) Claim(ctx context.Context, c planner.Claim) ([]engine.Yield, error) {
	yields := make([]engine.Yield, len(c.Picks))
	return yields, s.call(ctx, "Claim", func() {
		s.lastLease++
		for i, rows := range s.pick(c.Picks, c.Total) {
			for _, r := range rows {
				r.lease, s.leases[s.lastLease] = s.lastLease, time.Now().Add(lease)
				s.servedAt[turnOf(r.Stream)] = time.Now()
				yields[i].Jobs = append(yields[i].Jobs, &engine.Job{Stream: &r.Stream, Position: r.Position, Lease: r.lease})
			}
		}
	})
}

func (s *memoryStore) Settle(ctx context.Context, jobs []*engine.Job, closing []int64, _ []engine.Key) (settled engine.Settled, err error) {
	err = s.call(ctx, "Settle", func() {
		kept := map[int64]bool{}
		for _, job := range jobs {
			if r := s.rows[job.ID-1]; r.locked {
				settled.Pending, kept[job.Lease] = append(settled.Pending, job), true
			} else if r.lease == job.Lease {
				r.lease, r.done, r.outcomes = 0, job.Outcome.Kind == engine.Succeeded, append(r.outcomes, job.Outcome.Kind)
			}
		}
		for _, id := range closing {
			if !kept[id] {
				delete(s.leases, id)
			}
		}
	})
	return settled, err
}

func (s *memoryStore) Renew(ctx context.Context, leases []int64, _ time.Duration) (r engine.Renewal, err error) {
	err = s.call(ctx, "Renew", func() {
		for _, id := range leases {
			if _, live := s.leases[id]; live {
				s.leases[id], r.Renewed = time.Now().Add(lease), append(r.Renewed, id)
			} else {
				r.Lost = append(r.Lost, id)
			}
		}
	})
	return r, err
}

func (s *memoryStore) Heartbeat(ctx context.Context, _ []engine.Activity) error {
	return s.call(ctx, "Heartbeat", func() {})
}

func (s *memoryStore) Rescue(ctx context.Context, expiredBefore time.Time) (u engine.Rescued, err error) {
	err = s.call(ctx, "Rescue", func() {
		u.Now, u.Uptime = time.Now(), time.Since(s.startedAt)
		for id, expiry := range s.leases {
			if !expiry.Before(expiredBefore) {
				u.Expired = u.Expired || expiry.Before(u.Now)
				continue
			}
			delete(s.leases, id)
			for _, r := range s.rows {
				if r.lease == id {
					r.lease = 0
					u.Jobs++
				}
			}
		}
	})
	return u, err
}

func (s *memoryStore) Sweep(context.Context) (bool, error) { return false, nil }

func (s *memoryStore) Register(ctx context.Context) error { return s.call(ctx, "Register", func() {}) }

func (s *memoryStore) Unregister(ctx context.Context, _ []engine.Activity) error {
	return s.call(ctx, "Unregister", func() {})
}

func (s *memoryStore) Canceled(ctx context.Context, _ []int64) ([]int64, error) {
	return nil, s.call(ctx, "Canceled", func() {})
}

// start runs an engine with the default timings until the test ends. A run that fn doesn't fail succeeds.
func (s *memoryStore) start(t *testing.T, concurrency int, fn func(context.Context, *engine.Job) error, tasks ...string) *engine.Engine {
	cfg := engine.Config{
		Store: s, Concurrency: concurrency, PollInterval: time.Second, Lease: lease,
		ShutdownGrace: 20 * time.Second, Logger: slog.New(slog.DiscardHandler),
	}
	for _, name := range tasks {
		cfg.Tasks = append(cfg.Tasks, &engine.Task{Name: name, BatchSize: 1, Run: func(ctx context.Context, jobs []*engine.Job) {
			jobs[0].Outcome = engine.Outcome{Kind: engine.Succeeded}
			if err := fn(ctx, jobs[0]); err != nil {
				jobs[0].Outcome = engine.Outcome{Kind: engine.Failed, Report: &engine.Report{Error: err.Error()}}
				if engine.WasInterrupted(ctx) {
					jobs[0].Outcome.Kind = engine.Interrupted
				}
			}
		}})
	}
	e, returned := engine.New(cfg), make(chan error)
	go func() { returned <- e.Run(t.Context(), func(context.Context) {}) }()
	t.Cleanup(func() {
		s.breakCalls(fault{})
		assert.NoError(t, <-returned)
	})
	return e
}
