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
)

// events are what the other loops have to tell the claimer. They are guarded by mu.
type events struct {
	limitsChanged bool
	returned      bool              // jobs went back, behind the cursors
	ended         []*planner.Stream // of limited jobs
	snoozed       []snooze
	// refillAt is the length of the queue, in slots, at which the claimer wants to hear.
	refillAt float64
}

type snooze struct {
	group string
	delay time.Duration
}

// claimer is the loop that looks for work and claims it.
type claimer struct {
	surveyor
	engine    *Engine
	upkeep    *upkeep
	followUps followUps

	mustLookFully bool
	plannedAt     time.Time
	// upkeepUnderWay is nil unless a pass has yet to answer.
	upkeepUnderWay <-chan upkeepResult
	upkeepAt       time.Time // when to look for upkeep's sake
	upkeepUndone   bool
}

func newClaimer(e *Engine, u *upkeep) *claimer {
	batchSizes := map[string]int{}
	for _, t := range e.Tasks {
		batchSizes[t.Name] = t.BatchSize
	}
	return &claimer{engine: e, upkeep: u, surveyor: surveyor{store: e.Store, planner: planner.New(batchSizes, e.PollInterval), outdated: true}}
}

// run claims until ctx ends or, if that was asked for, nothing can run. Calls to the store use the
// lasting context: a claim that is cut short may still have taken jobs.
func (c *claimer) run(ctx, lasting context.Context) {
	e := c.engine
	for failures := 0; ctx.Err() == nil; {
		e.mu.Lock()
		idle := e.UntilIdle && e.claimed == 0 && time.Now().After(e.postponedUntil)
		e.mu.Unlock()
		busy, err := c.round(ctx, lasting, idle)
		if err != nil {
			c.outdated = true
			Sleep(ctx, RetryDelay(failures))
			failures++
			continue
		}
		failures = 0
		if idle && !busy && !c.expectsWork() {
			return
		}
		if !busy || !c.outdated {
			c.rest(ctx)
		}
	}
}

// expectsWork reports whether jobs may become claimable in a moment: upkeep is unfinished, or a
// limit refused them only because another worker was claiming under it.
func (c *claimer) expectsWork() bool {
	end := c.planner.NextWaitEnd(c.plannedAt)
	return c.upkeepUndone || c.upkeepUnderWay != nil || !end.IsZero() && end.Sub(c.plannedAt) < 5*time.Millisecond
}

// round looks and claims once. It reports whether there was anything to do.
func (c *claimer) round(ctx, lasting context.Context, exhaustive bool) (busy bool, err error) {
	c.readEvents()
	var outlook Outlook
	look := func(full bool) error {
		return c.engine.try(lasting, c.engine.callTime(), func(ctx context.Context) (err error) {
			outlook, err = c.look(ctx, full)
			return err
		})
	}
	if err := look(exhaustive || c.mustLookFully); err != nil {
		return false, err
	}
	c.mustLookFully = false
	if c.requestUpkeep(ctx, outlook); c.outdated {
		if err := look(false); err != nil {
			return false, err
		}
		c.outdated = true // there may be more upkeep
	}
	claimed, tried, err := c.claim(lasting)
	for exhaustive && tried && !claimed { // those streams were limited or locked; the next may not be
		claimed, tried, err = c.claim(lasting)
	}
	return claimed || c.outdated || c.planner.WantsPage(time.Now()), err
}

// requestUpkeep has whatever is due done, and waits a moment for that.
func (c *claimer) requestUpkeep(ctx context.Context, o Outlook) {
	c.upkeepAt = time.Time{}
	for _, due := range []time.Time{o.Due.Schedule, o.Due.Job, o.Due.Marker} {
		if wait := due.Sub(o.Now); wait > 0 {
			c.upkeepAt = earliest(c.upkeepAt, c.lookedAt.Add(min(wait, c.engine.PollInterval)))
		} else if !due.IsZero() {
			c.upkeepAt = earliest(c.upkeepAt, c.lookedAt.Add(lockedRetry))
		}
	}
	if c.upkeepUnderWay != nil {
		return
	}
	c.upkeepUndone = false
	if first := o.Due.first(); first.IsZero() || first.After(o.Now) {
		return
	}
	c.upkeepUnderWay = c.upkeep.start(o, c.floor)
	patience := upkeepPatience
	if c.engine.UntilIdle { // tests use this, and want the same order every time
		patience = c.engine.callTime()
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
	c.upkeepAt = earliest(c.upkeepAt, result.retryAt)
	c.outdated = c.outdated || result.changed
}

// readEvents takes in what has happened, and returns what the worker can take now.
func (c *claimer) readEvents() (want planner.Demand, in epoch) {
	e, now := c.engine, time.Now()
	e.mu.Lock()
	want, in = e.demand(now), e.epoch
	happened := e.events
	e.events = events{refillAt: float64(e.throughput.ahead(e.Concurrency))/2 + e.throughput.lead(e.Concurrency)}
	e.mu.Unlock()

	if happened.limitsChanged {
		c.planner.LimitsChanged()
	}
	for _, s := range happened.ended {
		c.planner.JobEnded(*s)
	}
	for _, s := range happened.snoozed {
		c.planner.GroupSnoozed(s.group, s.delay, now)
	}
	c.mustLookFully = c.mustLookFully || happened.returned
	select {
	case result := <-c.upkeepUnderWay:
		c.upkeepDone(result)
	default:
	}
	return want, in
}

func (c *claimer) plan(want planner.Demand) *planner.Plan {
	c.plannedAt = time.Now()
	return c.planner.Plan(want, c.plannedAt)
}

// claim takes jobs from the streams that are next in line, if there are any to try, and starts them.
func (c *claimer) claim(ctx context.Context) (claimed, tried bool, err error) {
	want, in := c.readEvents()
	if c.mustLookFully { // jobs have gone back since the last look
		return false, false, nil
	}
	plan := c.plan(want)
	if plan == nil {
		return false, false, nil
	}
	var (
		claim  planner.Claim
		yields []Yield
		sentAt time.Time
	)
	if err := c.engine.try(ctx, c.engine.callTime(), func(ctx context.Context) (err error) {
		if picks, total := plan.Peek(); picks != nil {
			seen, err := c.store.Peek(ctx, picks, total)
			if err != nil {
				return err
			}
			plan.Share(seen, total)
		}
		if claim, sentAt = plan.Claim(), time.Now(); len(claim.Picks) > 0 {
			yields, err = c.store.Claim(ctx, claim)
		}
		return err
	}); err != nil {
		c.planner.ClaimFailed()
		return false, false, err
	}

	results, yielded := make([]planner.Result, len(yields)), make([][]*Job, len(yields))
	for i, y := range yields {
		results[i], yielded[i] = c.adopt(y), y.Jobs
	}
	plan.Record(results, time.Now(), c.dbNow)
	jobs := planner.InOrder(claim, yielded)
	if claimed = len(jobs) > 0; claimed {
		c.engine.dispatch(jobs, sentAt, in)
		c.followUps.restart() // a stream may have seemed empty only because a row was locked
	}
	return claimed, true, nil
}

// adopt ties a yield's jobs to their task, and sums them up for the planner.
func (c *claimer) adopt(y Yield) planner.Result {
	result := planner.Result{Jobs: len(y.Jobs), Limit: y.Limit}
	if len(y.Jobs) == 0 {
		return result
	}
	e, first := c.engine, y.Jobs[0]
	task := e.tasks[first.Task]
	for _, job := range y.Jobs {
		job.task, job.limited = task, y.Limit != nil
		result.Bytes, result.Last = result.Bytes+job.bytes(), job.Position
	}
	e.mu.Lock()
	defer e.mu.Unlock()
	activity := e.activityOf(task.Name)
	activity.MaxLag = max(activity.MaxLag, c.dbNow.Sub(first.DueAt))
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
		if want.Slots > 0 && (c.outdated || c.mustLookFully || c.planner.WantsPage(time.Now()) ||
			c.plan(planner.Demand{Slots: 1, Room: want.Room}) != nil) {
			return
		}
		wakeAt := earliest(c.lookedAt.Add(e.PollInterval), c.upkeepAt, c.idleAt())
		if want.Slots > 0 {
			wakeAt = earliest(wakeAt, c.followUps.next, c.planner.NextWaitEnd(c.plannedAt))
			if c.owesFullLook {
				wakeAt = earliest(wakeAt, c.fullBudget.next)
			}
		} else if c.outdated {
			wakeAt = earliest(wakeAt, c.lookedAt.Add(busyLookInterval))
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

// idleAt returns when to check whether an UntilIdle run is over, or zero while it can't be.
func (c *claimer) idleAt() time.Time {
	e := c.engine
	e.mu.Lock()
	defer e.mu.Unlock()
	if !e.UntilIdle || e.claimed > 0 || c.expectsWork() {
		return time.Time{}
	}
	return c.lookedAt.Add(max(e.postponedUntil.Sub(c.lookedAt), 0))
}

// earliest treats the zero time as never.
func earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}
