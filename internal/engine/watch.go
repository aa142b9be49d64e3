package engine

import (
	"context"
	"reflect"
	"slices"
	"time"
)

const (
	statusInterval = 100 * time.Millisecond
	// stuckAfter is how long a handler may outlive its context before it is reported.
	stuckAfter = 500 * time.Millisecond
)

// Status is a worker's health.
type Status struct {
	Connected bool
	Listening bool
	Stopping  bool
	Running   int
	Stuck     []int64
}

// SetListening records whether notifications arrive. Some may have been missed until now.
func (e *Engine) SetListening(listening bool) {
	e.mu.Lock()
	e.listening = listening
	e.mu.Unlock()
	e.statusChanged.raise()
	if listening {
		e.Control()
	}
}

// watch cancels the runs of jobs that were canceled, until ctx ends.
func (e *Engine) watch(ctx context.Context) {
	poll := time.NewTicker(e.PollInterval)
	defer poll.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case <-poll.C:
		case <-e.checkCanceled:
		}
		e.mu.Lock()
		running := e.runningIDs()
		e.mu.Unlock()
		if len(running) > 0 {
			_ = e.try(ctx, func(ctx context.Context) error { return e.interruptCanceled(ctx, running) }) // the next poll or renewal asks again
		}
	}
}

func (e *Engine) interruptCanceled(ctx context.Context, running []int64) error {
	ids, err := e.Store.Canceled(ctx, running)
	canceled := setOf(ids)
	e.mu.Lock()
	defer e.mu.Unlock()
	for r := range e.runs {
		if slices.ContainsFunc(r.jobs, func(job *Job) bool { return canceled[job.ID] }) {
			r.interrupt(errCanceled)
		}
	}
	return err
}

// reportStatus tells OnStatus of each change, until ctx ends.
func (e *Engine) reportStatus(ctx context.Context) {
	tick := time.NewTicker(statusInterval)
	defer tick.Stop()
	var last Status
	for over := false; !over; {
		select {
		case <-ctx.Done():
			over = true
		case <-tick.C:
		case <-e.statusChanged:
		}
		status := e.status()
		if over {
			status.Connected, status.Listening, status.Stopping = false, false, true
		}
		if e.OnStatus != nil && !reflect.DeepEqual(status, last) {
			last = status
			e.OnStatus(status)
		}
	}
}

// status logs each handler that is newly stuck.
func (e *Engine) status() Status {
	var newlyStuck []*Job
	e.mu.Lock()
	s := Status{Connected: e.connected, Listening: e.listening, Stopping: e.stopping}
	for r := range e.runs {
		s.Running += len(r.jobs)
		if r.overdueAt.IsZero() || time.Since(r.overdueAt) < stuckAfter {
			continue
		}
		for _, job := range r.jobs {
			s.Stuck = append(s.Stuck, job.ID)
		}
		if !r.stuck {
			r.stuck = true
			newlyStuck = append(newlyStuck, r.jobs...)
		}
	}
	e.mu.Unlock()
	for _, job := range newlyStuck {
		e.Logger.Warn("pgwork: a handler ignores the end of its context and keeps its slot", "task", job.Task, "id", job.ID)
	}
	slices.Sort(s.Stuck)
	return s
}
