package engine

import (
	"context"
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

const (
	// busyLookInterval is how often wake-ups make a worker with no free slot look, for upkeep's sake.
	busyLookInterval = 50 * time.Millisecond
	// upkeepPatience is how long a claim waits for upkeep, which may make a more urgent job ready.
	upkeepPatience = 100 * time.Millisecond
	// maxMarkerRetries keeps a run until idle from waiting for a lock that an application holds.
	maxMarkerRetries = 8
)

// events are what the other loops have to tell the claimer. They are guarded by mu.
type events struct {
	limitsChanged bool
	returned      bool    // jobs went back, behind the cursors
	woken         taskSet // may have new jobs; "" stands for all
	ended         taskSet // limited jobs of theirs have
	// refillAt is the length of the queue, in slots, at which the claimer wants to hear.
	refillAt float64
}

type taskSet map[string]bool

func (s *taskSet) add(task string) {
	if *s == nil {
		*s = taskSet{}
	}
	(*s)[task] = true
}

// claimer is the loop that looks for work and claims it.
type claimer struct {
	surveyor
	engine    *Engine
	upkeep    *upkeep
	followUps followUps

	mustLookFully bool
	// upkeepUnderWay is nil unless a pass has yet to answer.
	upkeepUnderWay <-chan upkeepResult
	upkeepAt       time.Time // when to look for upkeep's sake
	upkeepUndone   bool
	markerRetries  int // since the last claim
}

func newClaimer(e *Engine, u *upkeep) *claimer {
	batchSizes := map[string]int{}
	for _, t := range e.Tasks {
		batchSizes[t.Name] = t.BatchSize
	}
	return &claimer{engine: e, upkeep: u, surveyor: surveyor{
		store: e.Store, planner: planner.New(batchSizes, e.PollInterval), pollInterval: e.PollInterval, outdated: true,
	}}
}

// run claims until ctx ends or, if that was asked for, nothing can run. Calls to the store use the
// lasting context: a claim that is cut short may still have taken jobs.
func (c *claimer) run(ctx, lasting context.Context) {
	idle := func() bool {
		at := c.engine.idleFrom()
		return !at.IsZero() && !at.After(time.Now())
	}
	for failures := 0; ctx.Err() == nil; {
		wasIdle := idle()
		busy, err := c.round(ctx, lasting, wasIdle)
		if err != nil {
			c.outdated = true
			Sleep(ctx, RetryDelay(failures))
			failures++
			continue
		}
		failures = 0
		if wasIdle && !busy && !c.expectsWork() && idle() {
			return
		}
		if !busy || !c.outdated {
			c.rest(ctx)
		}
	}
}

// expectsWork reports whether unfinished upkeep may make jobs ready in a moment.
func (c *claimer) expectsWork() bool { return c.upkeepUndone || c.upkeepUnderWay != nil }

// round looks and claims once. It reports whether there was anything to do.
func (c *claimer) round(ctx, lasting context.Context, exhaustive bool) (busy bool, err error) {
	var (
		outlook Outlook
		claimed bool
	)
	look := func(least planner.Scope) error {
		want, in := c.readEvents()
		least.FromStart, c.mustLookFully = least.FromStart || c.mustLookFully, false
		var sentAt time.Time
		if err := c.engine.try(lasting, func(ctx context.Context) (err error) {
			c.engine.beginClaim()
			outlook, err = c.look(ctx, least, want)
			sentAt = c.engine.endClaim(ctx, outlook.Guessed)
			return err
		}); err != nil {
			c.planner.ClaimFailed()
			return err
		}
		if outlook.Guessed != nil {
			claimed = c.start(c.planner.Guessed(want), planner.Claim{}, outlook.Guessed, sentAt, in) || claimed
		}
		return nil
	}
	if err := look(planner.Scope{AllTasks: exhaustive, FromStart: exhaustive}); err != nil {
		return false, err
	}
	if c.requestUpkeep(ctx, outlook, exhaustive); c.outdated {
		if err := look(planner.Scope{FromStart: c.engine.UntilIdle}); err != nil {
			return false, err
		}
		c.outdated = true // there may be more upkeep
	}
	for tried := true; tried && !claimed && ctx.Err() == nil; { // if those streams are held or locked, the next may not be
		claimed, tried, err = c.claim(lasting)
	}
	want, _ := c.readEvents()
	return claimed || c.outdated || c.planner.HasWork(want, time.Now()), err
}

// requestUpkeep has whatever is due done, and waits a moment for that.
func (c *claimer) requestUpkeep(ctx context.Context, o Outlook, idle bool) {
	c.upkeepAt = time.Time{}
	for _, due := range o.Due.all() {
		if !due.IsZero() && !due.After(o.Now) {
			due = o.Now.Add(lockedRetry)
		}
		c.upkeepAt = planner.Earliest(c.upkeepAt, c.localTime(due))
	}
	if c.upkeepUnderWay != nil {
		return
	}
	// A marker that is about to fall due has met a lock. If that was a worker's, it will be gone by then.
	c.upkeepUndone = idle && !o.Due.Marker.IsZero() && o.Due.Marker.Sub(o.Now) < lockedRetry && c.markerRetries < maxMarkerRetries
	if c.upkeepUndone {
		c.markerRetries++
	}
	if first := o.Due.first(); first.IsZero() || first.After(o.Now) {
		return
	}
	c.upkeepUnderWay = c.upkeep.start(o, c.floor)
	patience := upkeepPatience
	if c.engine.UntilIdle { // tests use this, and want the same order every time
		patience = time.Minute
	}
	select {
	case result := <-c.upkeepUnderWay:
		c.upkeepDone(result)
	case <-time.After(patience):
	case <-ctx.Done():
	}
}

func (c *claimer) upkeepDone(result upkeepResult) {
	c.upkeepUnderWay, c.upkeepUndone = nil, !result.retryAt.IsZero()
	c.upkeepAt = planner.Earliest(c.upkeepAt, result.retryAt)
	c.outdated = c.outdated || result.changed
	for _, task := range result.promoted {
		c.planner.Rewind(task, result.promotedFrom)
	}
}

// readEvents takes in what has happened, and returns what the worker can take now.
func (c *claimer) readEvents() (want planner.Demand, in epoch) {
	select {
	case result := <-c.upkeepUnderWay:
		c.upkeepDone(result)
	default:
	}
	e, now := c.engine, time.Now()
	e.mu.Lock()
	want, in = e.demand(now), e.epoch
	happened := e.events
	e.events = events{refillAt: float64(e.throughput.ahead(e.Concurrency))/2 + e.throughput.lead(e.Concurrency)}
	e.mu.Unlock()

	if happened.limitsChanged || happened.returned { // jobs that go back get their charges back
		c.planner.LimitsChanged()
	}
	for task := range happened.woken {
		c.planner.Wake(task, now)
	}
	for task := range happened.ended {
		c.planner.JobEnded(task)
	}
	c.mustLookFully = c.mustLookFully || happened.returned
	return want, in
}

// claim takes jobs from the streams that are next in line, if there are any to try, and starts them.
func (c *claimer) claim(ctx context.Context) (claimed, tried bool, err error) {
	want, in := c.readEvents()
	if c.mustLookFully { // jobs have gone back since the last look
		return false, false, nil
	}
	plan := c.planner.Plan(want, time.Now())
	if plan == nil {
		return false, false, nil
	}
	var (
		claim  planner.Claim
		yields []Yield
		sentAt time.Time
	)
	if err := c.engine.try(ctx, func(ctx context.Context) (err error) {
		if picks, total := plan.Peek(); picks != nil {
			seen, err := c.store.Peek(ctx, picks, total)
			if err != nil {
				return err
			}
			plan.Share(seen, total)
		}
		if claim = plan.Claim(); len(claim.Picks) > 0 {
			c.engine.beginClaim()
			yields, err = c.store.Claim(ctx, claim)
			sentAt = c.engine.endClaim(ctx, yields)
		}
		return err
	}); err != nil {
		c.planner.ClaimFailed()
		return false, false, err
	}
	return c.start(plan, claim, yields, sentAt, in), true, nil
}

// start hands on the jobs of a claim that was sent at a time, and reports whether there were any.
func (c *claimer) start(plan *planner.Plan, claim planner.Claim, yields []Yield, sentAt time.Time, in epoch) (claimed bool) {
	results, yielded := make([]planner.Result, len(yields)), make([][]*Job, len(yields))
	for i, y := range yields {
		results[i], yielded[i] = c.adopt(y), y.Jobs
	}
	plan.Record(results, time.Now(), c.dbNow)
	jobs := planner.InOrder(claim, yielded)
	if claimed = len(jobs) > 0; claimed {
		c.engine.dispatch(jobs, sentAt, in)
		c.markerRetries = 0
		c.followUps.restart() // a stream may have seemed empty only because a row was locked
	}
	return claimed
}

// adopt ties a yield's jobs to their task, and sums them up for the planner.
func (c *claimer) adopt(y Yield) planner.Result {
	e, result := c.engine, planner.Result{Jobs: len(y.Jobs), Limit: y.Limit}
	for _, job := range y.Jobs {
		job.limited = y.Limit != nil
		result.Bytes, result.Last = result.Bytes+job.bytes(), job.Position
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	if y.Limit != nil && y.Limit.Busy {
		e.postponedUntil = time.Now().Add(time.Second)
	}
	if len(y.Jobs) > 0 {
		task := e.tasks[y.Jobs[0].Task]
		for _, job := range y.Jobs {
			job.task = task
		}
		activity := e.activityOf(task.Name)
		activity.MaxLag = max(activity.MaxLag, c.dbNow.Sub(y.Jobs[0].DueAt))
	}
	return result
}

// rest waits until another round would be of use.
func (c *claimer) rest(ctx context.Context) {
	e := c.engine
	for {
		select {
		case <-e.newWork:
			c.outdated = true
			c.followUps.restart()
		default:
		}
		want, _ := c.readEvents()
		now := time.Now()
		if want.Slots > 0 && (c.outdated || c.mustLookFully) || c.planner.HasWork(want, now) {
			return
		}
		wakeAt := planner.Earliest(c.polledAt.Add(e.PollInterval), c.upkeepAt)
		if !c.expectsWork() {
			wakeAt = planner.Earliest(wakeAt, e.idleFrom())
		}
		if want.Slots > 0 {
			wakeAt = planner.Earliest(wakeAt, c.followUps.next, c.planner.NextWaitEnd(now), c.localTime(c.planner.NextTurnDue()))
			if c.owed.FromStart {
				wakeAt = planner.Earliest(wakeAt, c.budget.next)
			}
		} else if c.outdated {
			wakeAt = planner.Earliest(wakeAt, c.lookedAt.Add(busyLookInterval))
		}

		select {
		case <-ctx.Done():
			return
		case <-e.stateChanged:
		case <-e.newWork:
			e.newWork.raise() // for the top of the loop
		case now := <-time.After(time.Until(wakeAt)):
			c.outdated = true
			c.followUps.looked(now)
			return
		}
	}
}

// idleFrom returns from when a run until idle may be over, or zero while it can't be. A sweep may
// find jobs that lack their turns.
func (e *Engine) idleFrom() time.Time {
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.UntilIdle || e.claimed > 0 || !e.swept {
		return time.Time{}
	}
	return e.postponedUntil.Add(1)
}
