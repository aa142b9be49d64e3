package pgwork

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/jackc/puddle/v2"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

// Waiters are polled for together: soon after one arrives, and then less and less often.
const (
	firstWaitPoll = 2 * time.Millisecond
	lastWaitPoll  = 200 * time.Millisecond
)

// waitPollTimeout ends a poll on a connection that has gone silent. It doubles after each poll that it
// cuts short, since that one may only have been bringing large results over a slow link.
const waitPollTimeout = 5 * time.Second

// waiters are the calls of Wait. One goroutine polls for all of them, while there are any.
type waiters struct {
	mu      sync.Mutex
	byJob   map[int64]map[chan waited]bool // nil while nothing polls
	arrived chan struct{}
	stop    context.CancelFunc
}

type waited struct {
	info *JobInfo
	err  error
}

// Wait returns a job once it has succeeded, is dead or is canceled. It returns [ErrNotFound] once
// the job is gone, as a succeeded job is unless it has a result or its task has a Keep. All waiters of
// a Queue share one query at a time on its pool, and wait through an outage.
func (q *Queue) Wait(ctx context.Context, id int64) (*JobInfo, error) {
	w, answer := &q.waiters, make(chan waited, 1)
	w.mu.Lock()
	if w.byJob == nil {
		polling, stop := context.WithCancel(context.Background())
		w.byJob, w.arrived, w.stop = map[int64]map[chan waited]bool{}, make(chan struct{}, 1), stop
		go q.pollWaiters(polling, w.arrived) //nolint:contextcheck // it serves every caller
	}
	if w.byJob[id] == nil {
		w.byJob[id] = map[chan waited]bool{}
	}
	w.byJob[id][answer] = true
	select {
	case w.arrived <- struct{}{}:
	default:
	}
	w.mu.Unlock()
	defer w.leave(id, answer)

	select {
	case a := <-answer:
		return a.info, a.err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (w *waiters) leave(id int64, answer chan waited) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if delete(w.byJob[id], answer); len(w.byJob[id]) == 0 {
		delete(w.byJob, id)
	}
	if len(w.byJob) == 0 {
		w.stop()
		w.byJob = nil
	}
}

func (q *Queue) pollWaiters(ctx context.Context, arrived <-chan struct{}) {
	timeout := waitPollTimeout
	for pause := firstWaitPoll; ; pause = min(pause+pause/2, lastWaitPoll) {
		select {
		case <-ctx.Done():
			return
		case <-arrived:
			pause = firstWaitPoll
		case <-time.After(pause):
		}
		started := time.Now()
		poll, cancel := context.WithTimeout(context.WithoutCancel(ctx), timeout)
		if q.answerWaiters(poll); poll.Err() != nil {
			timeout *= 2
		} else {
			timeout = waitPollTimeout
		}
		cancel()
		engine.Sleep(ctx, min(max(firstWaitPoll, 4*time.Since(started)), lastWaitPoll)) // most of the time, the pool is left alone
	}
}

// answerWaiters answers those who were waiting before it asked: a later one's job may be newer than
// what it saw.
func (q *Queue) answerWaiters(ctx context.Context) {
	asking := map[int64][]chan waited{}
	q.waiters.mu.Lock()
	for id, answers := range q.waiters.byJob {
		asking[id] = slices.Collect(maps.Keys(answers))
	}
	q.waiters.mu.Unlock()

	unfinished, err := q.client.Unfinished(ctx, q.pool, slices.Collect(maps.Keys(asking)))
	for _, id := range unfinished {
		delete(asking, id)
	}
	var infos []*JobInfo
	if err == nil && len(asking) > 0 {
		infos, err = q.getMany(ctx, slices.Collect(maps.Keys(asking)))
	}
	if err != nil && !store.NeedsRepair(err) && !errors.Is(err, puddle.ErrClosedPool) {
		return
	}
	found := map[int64]*JobInfo{}
	for _, info := range infos {
		found[info.ID] = info
	}
	for id, answers := range asking {
		for _, answer := range answers {
			a := waited{err: err}
			if info := found[id]; info == nil {
				a.err = cmp.Or(err, jobNotFound(id))
			} else if a.info = new(*info); !slices.Contains([]State{StateSucceeded, StateDead, StateCanceled}, info.State) {
				continue // it has just been retried
			}
			select {
			case answer <- a:
			default:
			}
		}
	}
}
