// Package engine decides when a worker claims, runs, renews, settles and stops. It knows no SQL.
//
// A job passes through three loops: claim.go takes it from the [Store] and queues it, run.go hands
// it to its task, and settle.go stores its outcome. Beside them upkeep.go makes jobs ready, lease.go
// keeps claims alive, rescue.go frees those of dead workers, sweep.go removes what has expired, and
// watch.go looks after running handlers.
package engine

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"
)

// ErrClaimLost is the cause with which a run is canceled when its lease can't be renewed.
var ErrClaimLost = errors.New("pgwork: the job is no longer this run's")

var (
	errShutdown = errors.New("pgwork: the worker's shutdown grace has ended")
	errCanceled = fmt.Errorf("%w: it was canceled", ErrClaimLost)
)

// Config describes a worker. Every field is needed, except OnStatus.
type Config struct {
	Store         Store
	Tasks         []*Task
	Concurrency   int
	PollInterval  time.Duration
	Lease         time.Duration
	ShutdownGrace time.Duration
	// UntilIdle ends the run once nothing can run now.
	UntilIdle bool
	// FireSchedules enqueues the ticks that fell due since floor, and returns how many schedules moved.
	FireSchedules func(ctx context.Context, floor time.Time) (int, error)
	Logger        *slog.Logger
	OnStatus      func(Status)
}

// Engine is one worker. It runs once.
type Engine struct {
	Config
	tasks map[string]*Task
	// handlerContext has the values of Run's context, and never ends.
	handlerContext context.Context //nolint:containedctx // runs start from several goroutines
	stop           context.CancelFunc

	newWork          signal // to the claimer: there may be new jobs
	stateChanged     signal // to the claimer: this worker's own state has changed
	outcomesReady    signal // to the settler: there are outcomes
	outcomesSetAside signal // to the retrying loop: outcomes have met a lock
	queueEmptied     signal // to the settler: the queue is empty
	windingDown      signal // to the shutdown: a run is over, or outcomes were stored
	checkCanceled    signal // to the watcher: a running job may have been canceled
	statusChanged    signal // to the reporter
	outcomesStored   signal // to a suspect that waits to run alone

	narrowed atomic.Bool // the last notification named a task

	mu sync.Mutex // guards all that follows
	// claimed counts the jobs in queue, in runs, in outcomes and with the settler.
	claimed    int
	queue      queue
	runs       map[*run]struct{}
	outcomes   []*Job
	pending    pendingOutcomes
	unstored   unstored
	leases     map[int64]*lease
	renewals   renewals
	throughput throughput
	stale      *time.Timer
	// suspects is how much of the concurrency the claimed suspects count for; see suspectWeight.
	suspects   int
	lastChance bool // one of them must run alone
	swept      bool // a sweep has got to its end
	// postponedUntil is when jobs that this worker has had to leave for a moment are back.
	postponedUntil time.Time
	events         events
	activity       map[string]*Activity
	epoch          epoch
	// returning counts jobs on their way back, which later ones must not overtake.
	returning int
	connected bool
	failed    bool // some call has
	listening bool
	stopping  bool
	fatal     error
}

// epoch counts the events that outdate a claim that is under way.
type epoch struct{ controls, giveBacks int }

// New returns an engine that is ready to run.
func New(cfg Config) *Engine {
	e := &Engine{
		Config: cfg, tasks: map[string]*Task{},
		newWork: newSignal(), stateChanged: newSignal(), outcomesReady: newSignal(), queueEmptied: newSignal(),
		windingDown: newSignal(), checkCanceled: newSignal(), statusChanged: newSignal(), outcomesStored: newSignal(),
		outcomesSetAside: newSignal(), pending: pendingOutcomes{byNeed: map[string]*pendingSet{}},
		runs: map[*run]struct{}{}, leases: map[int64]*lease{}, activity: map[string]*Activity{},
	}
	for _, t := range cfg.Tasks {
		e.tasks[t.Name] = t
	}
	return e
}

// Wake says that a task, or with "" any, may have new jobs.
func (e *Engine) Wake(task string) {
	if task != "" && e.tasks[task] == nil {
		return
	}
	e.mu.Lock()
	e.events.woken.add(task)
	e.mu.Unlock()
	e.newWork.raise()
}

// Notify acts on the payload of a notification, as wakeups.sql describes them. Calls come in their order.
func (e *Engine) Notify(payload string) {
	task, narrows := strings.CutPrefix(payload, "only:")
	narrowed := e.narrowed.Swap(narrows)
	switch {
	case narrows:
		e.Wake(task)
	case payload == "" && !narrowed, payload == "all":
		e.Wake("")
	case payload == "control":
		e.Control()
	}
}

// Control says that a running job may have been canceled, or a limit changed.
func (e *Engine) Control() {
	e.mu.Lock()
	e.epoch.controls++
	e.events.limitsChanged = true
	e.giveBackQueue()
	e.mu.Unlock()
	e.checkCanceled.raise()
	e.Wake("")
}

// Run works until ctx ends, the queue is idle if that was asked for, or the store fails for good.
// It calls started, in a goroutine that it waits for, once the store has answered.
func (e *Engine) Run(ctx context.Context, started func(context.Context)) error {
	e.handlerContext = context.WithoutCancel(ctx)
	callers := ctx
	ctx, e.stop = context.WithCancel(ctx)
	defer e.stop()
	// The loops that see jobs out run on after ctx has ended.
	lasting, end := context.WithCancel(e.handlerContext)
	var loops sync.WaitGroup
	defer loops.Wait()
	defer end()
	loops.Go(func() { e.reportStatus(lasting) })
	context.AfterFunc(ctx, e.beginShutdown)

	rescuer, upkeep := &rescuer{Engine: e}, &upkeep{engine: e, requests: make(chan upkeepRequest, 1)}
	if !e.persist(ctx, e.Store.Register) || !rescuer.catchUp(ctx) {
		return e.fatalError()
	}
	loops.Go(func() { started(lasting) })
	loops.Go(func() { e.settle(lasting) })
	loops.Go(func() { e.retryPending(lasting) })
	loops.Go(func() { e.renewLeases(lasting) })
	loops.Go(func() { e.sendHeartbeats(lasting) })
	loops.Go(func() { e.watch(lasting) })
	loops.Go(func() { rescuer.run(ctx) })
	loops.Go(func() { e.sweep(callers, ctx, rescuer.interval()) })
	loops.Go(func() { upkeep.run(lasting) })
	claimerDone := make(chan struct{})
	loops.Go(func() {
		defer close(claimerDone)
		defer e.stop()
		newClaimer(e, upkeep).run(ctx, lasting)
	})

	<-ctx.Done()
	err := e.shutDown(claimerDone)
	end()
	loops.Wait()
	e.unregister()
	return errors.Join(e.fatalError(), err)
}

// shutDown lets runs end, cancels those that outlast the grace, and waits for their outcomes.
func (e *Engine) shutDown(claimerDone <-chan struct{}) error {
	e.beginShutdown()
	graceEnd := time.Now().Add(e.ShutdownGrace)
	noRuns := func() bool { return len(e.runs) == 0 }
	if !e.await(e.ShutdownGrace, noRuns) {
		e.mu.Lock()
		for r := range e.runs {
			r.interrupt(errShutdown)
		}
		e.mu.Unlock()
		e.await(min(max(e.ShutdownGrace/4, time.Second), 5*time.Second), noRuns)
	}
	giveUp := time.Now().Add(max(time.Until(graceEnd), 5*time.Second))
	select {
	case <-claimerDone: // a claim that was under way has been given back
	case <-time.After(time.Until(giveUp)):
	}
	e.await(time.Until(giveUp), func() bool { return e.fatal != nil || e.claimed == len(e.runningIDs()) })

	e.mu.Lock()
	defer e.mu.Unlock()
	var errs []error
	for r := range e.runs {
		for _, job := range r.jobs {
			errs = append(errs, fmt.Errorf("pgwork: the handler of job %d (%q) ignored the end of its context "+
				"and is still running; the job runs again when its lease expires", job.ID, job.Task))
		}
	}
	if unstored := e.claimed - len(errs); unstored > 0 && e.fatal == nil {
		errs = append(errs, fmt.Errorf("pgwork: stopped before the database took the outcomes of %d jobs; "+
			"they run again when their lease expires", unstored))
	}
	for _, l := range e.leases {
		l.expiry.Stop()
	}
	return errors.Join(errs...)
}

func (e *Engine) beginShutdown() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.stopping = true
	e.giveBackQueue()
	e.statusChanged.raise()
	e.outcomesStored.raise()
}

// await waits for a condition on what mu guards, and reports whether it came in time.
func (e *Engine) await(limit time.Duration, condition func() bool) bool {
	timeout := time.After(limit)
	for {
		e.mu.Lock()
		met := condition()
		e.mu.Unlock()
		if met {
			return true
		}
		select {
		case <-e.windingDown:
		case <-timeout:
			return false
		}
	}
}

func (e *Engine) fatalError() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.fatal
}

// signal wakes one goroutine. Raises that it hasn't yet seen count as one.
type signal chan struct{}

func newSignal() signal { return make(signal, 1) }

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}
