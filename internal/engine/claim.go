package engine

import (
	"context"
	"time"
)

const (
	// After a wake-up a worker looks again at growing intervals, for commits that sent none.
	firstEcho = 2 * time.Millisecond
	lastEcho  = 512 * time.Millisecond
	// busyLookInterval is how often wake-ups make a worker with no free slot look, for upkeep's sake.
	busyLookInterval = 50 * time.Millisecond
)

// news is what the other loops have to tell the claimer. It is guarded by mu.
type news struct {
	limitsChanged bool
	returned      bool      // jobs went back, behind the cursors
	freed         []*Stream // limited jobs ended
	snoozed       []snooze
	// nudgeAtSlots is the queue length at which the claimer wants a nudge.
	nudgeAtSlots float64
}

type snooze struct {
	group string
	delay time.Duration
}

// claimer is the loop that looks for work, makes it ready and claims it.
type claimer struct {
	*Engine
	streams *directory
	maxJobs int // as many as fitted maxClaimBytes last time

	fullPace, urgentPace pace
	pagesCost            time.Duration
	lookedUrgently       bool
	owesFullLook         bool
	mustLookFully        bool
	stirred              bool // there may be jobs that the directory lacks
	contended            bool // upkeep was left to another worker
	floor                time.Time
	dbNow                time.Time // at lookedAt

	lookedAt  time.Time
	plannedAt time.Time
	tendAt    time.Time
	echoAt    time.Time
	echo      time.Duration
}

func newClaimer(e *Engine) *claimer {
	return &claimer{Engine: e, streams: newDirectory(e.tasks), maxJobs: MaxClaim, stirred: true}
}

// run claims until ctx ends or, if that was asked for, nothing can run. Calls to the store use the
// lasting context: a claim that is cut short may still have taken jobs.
func (c *claimer) run(ctx, lasting context.Context) {
	for failures := 0; ctx.Err() == nil; {
		c.mu.Lock()
		idle := c.UntilIdle && c.held == 0 && time.Now().After(c.postponedUntil)
		c.mu.Unlock()
		var busy bool
		if c.try(lasting, c.callTime(), func(ctx context.Context) (err error) {
			busy, err = c.round(ctx, idle)
			return err
		}) != nil {
			c.stirred, c.maxJobs = true, 1 // a claim may have been too much for the network
			Sleep(ctx, RetryDelay(failures))
			failures++
			continue
		}
		failures = 0
		if idle && !busy && !c.contended && !c.heldBriefly() {
			return
		}
		if !busy || !c.stirred {
			c.rest(ctx)
		}
	}
}

// heldBriefly reports whether a limit holds jobs for only a moment, as it does while another worker
// claims under it.
func (c *claimer) heldBriefly() bool {
	end := c.streams.holds.nextEnd(c.plannedAt)
	return !end.IsZero() && end.Sub(c.plannedAt) < 5*time.Millisecond
}

// round looks, tends and claims once. It reports whether there was anything to do.
func (c *claimer) round(ctx context.Context, mustLookFully bool) (busy bool, err error) {
	c.contended = false
	want, in := c.readNews()
	sentAt := time.Now()
	outlook, err := c.look(ctx, mustLookFully || c.mustLookFully, want)
	if err != nil {
		return false, err
	}
	c.mustLookFully = false
	taken := outlook.Taken != nil &&
		c.receive(c.streams.planOnly(want, c.maxJobs), []Yield{*outlook.Taken}, sentAt, in)
	if c.stirred, err = c.tend(ctx, outlook); err != nil || taken {
		return taken, err
	}
	if c.stirred { // what has just become ready may be the most urgent
		if _, err := c.look(ctx, false, demand{}); err != nil {
			return false, err
		}
		c.stirred = true
	}
	claimed, tried, err := c.claim(ctx)
	for mustLookFully && tried && !claimed { // those streams were held or locked; the next may not be
		claimed, tried, err = c.claim(ctx)
	}
	return claimed || c.stirred || c.canPage(), err
}

func (c *claimer) canPage() bool {
	return len(c.streams.unlisted) > 0 && len(c.streams.survey(false, time.Now()).After) > 0
}

// readNews takes in the news, and returns what the worker can take now.
func (c *claimer) readNews() (want demand, in epoch) {
	now := time.Now()
	c.mu.Lock()
	want, in = c.demand(now), c.epoch
	n := c.news
	c.news = news{nudgeAtSlots: float64(c.appetite.ahead(c.Concurrency))/2 + c.appetite.lead(c.Concurrency)}
	c.mu.Unlock()

	if n.limitsChanged {
		clear(c.streams.holds)
		for _, s := range c.streams.streams {
			s.limited = false
		}
	}
	for _, s := range n.freed {
		c.streams.holds.free(s)
	}
	for _, s := range n.snoozed {
		c.streams.holds[scope{group: s.group}] = hold{until: now.Add(min(s.delay, c.PollInterval))}
	}
	c.mustLookFully = c.mustLookFully || n.returned
	return want, in
}

// claim takes jobs from the streams that are next in line, if there are any to try.
func (c *claimer) claim(ctx context.Context) (claimed, tried bool, err error) {
	want, in := c.readNews()
	if c.mustLookFully { // jobs have gone back since the last look
		return false, false, nil
	}
	p := c.plan(want)
	switch len(p.candidates) {
	case 0:
		return false, false, nil
	case 1:
		only := &p.candidates[0]
		only.quota, only.more = p.most(only), true
	default:
		picks, total := p.peeks()
		seen, err := c.Store.Peek(ctx, picks, total)
		if err != nil {
			return false, false, err
		}
		p.deal(seen, total)
	}

	var yields []Yield
	sentAt := time.Now()
	if claim := p.claim(); len(claim.Picks) > 0 {
		if yields, err = c.Store.Claim(ctx, claim); err != nil {
			return false, false, err
		}
	}
	return c.receive(p, yields, sentAt, in), true, nil
}

// receive starts what a claim yielded, and reports whether there was anything.
func (c *claimer) receive(p *plan, yields []Yield, sentAt time.Time, in epoch) bool {
	jobs := c.harvest(p, yields)
	if len(jobs) > 0 {
		c.dispatch(jobs, sentAt, in)
		c.startEcho() // a stream may have seemed empty only because a row was locked
	}
	return len(jobs) > 0
}

func (c *claimer) plan(want demand) *plan {
	c.plannedAt = time.Now()
	return c.streams.plan(want, c.maxJobs, c.plannedAt)
}

// harvest updates the directory from what a claim yielded, and returns its jobs in running order.
func (c *claimer) harvest(p *plan, yields []Yield) []*Job {
	now, bytes, count := time.Now(), 0, 0
	for _, y := range yields {
		for _, job := range y.Jobs {
			bytes += job.Bytes()
		}
		count += len(y.Jobs)
	}
	if count > 0 {
		c.maxJobs = min(maxClaimBytes*count/max(bytes, 1)+1, MaxClaim)
	}

	yielded := make([][]*Job, len(p.candidates))
	for i := range p.candidates {
		cand := &p.candidates[i]
		var y Yield
		granted := cand.quota
		if granted > 0 {
			y, yields = yields[0], yields[1:]
			if cand.limited = y.Limit != nil; cand.limited {
				granted = y.Limit.Granted
				c.streams.holds.note(cand.Stream, y.Limit, now, c.PollInterval)
			}
		}
		yielded[i], cand.taken = y.Jobs, len(y.Jobs)
		c.adopt(cand, y.Jobs)
		ranOut := cand.taken < granted && bytes < maxClaimBytes || !cand.more && cand.taken == len(cand.seen)
		crowded := len(c.streams.streams) > maxStreams && cand.quota > 0
		if ranOut || crowded {
			c.streams.remove(cand.stream)
		}
	}
	c.streams.rotate(p.turns)
	return p.inOrder(yielded)
}

func (c *claimer) adopt(cand *candidate, jobs []*Job) {
	if len(jobs) == 0 {
		return
	}
	for _, job := range jobs {
		job.task, job.limited = cand.task, cand.limited
	}
	cand.moveTo(jobs[len(jobs)-1].Position, c.dbNow)
	cand.served, cand.turn.served = true, true
	c.mu.Lock()
	a := c.activityOf(cand.Task)
	a.MaxLag = max(a.MaxLag, c.dbNow.Sub(jobs[0].DueAt))
	c.mu.Unlock()
}

func (c *claimer) startEcho() {
	c.echo = firstEcho
	c.echoAt = time.Now().Add(c.echo)
}

// rest waits until another round would be of use.
func (c *claimer) rest(ctx context.Context) {
	for {
		select {
		case <-c.woken:
			c.stirred = true
			c.startEcho()
		default:
		}
		want, _ := c.readNews()
		if want.slots > 0 && (c.stirred || c.mustLookFully || c.canPage() || len(c.plan(demand{1, want.room}).candidates) > 0) {
			return
		}
		wakeAt := earliest(c.lookedAt.Add(c.PollInterval), c.tendAt, c.idleAt())
		if want.slots > 0 {
			wakeAt = earliest(wakeAt, c.echoAt, c.streams.holds.nextEnd(c.plannedAt))
			if c.owesFullLook {
				wakeAt = earliest(wakeAt, c.fullPace.next)
			}
		} else if c.stirred {
			wakeAt = earliest(wakeAt, c.lookedAt.Add(busyLookInterval))
		}

		select {
		case <-ctx.Done():
			return
		case <-c.nudged:
		case <-c.woken:
			c.woken.raise()
		case now := <-time.After(time.Until(wakeAt)):
			if c.stirred = true; !c.echoAt.IsZero() && !now.Before(c.echoAt) {
				c.echo *= 4
				if c.echoAt = now.Add(c.echo); c.echo > lastEcho {
					c.echoAt = time.Time{}
				}
			}
			return
		}
	}
}

// idleAt returns when to check whether an UntilIdle run is over, or zero while jobs are held.
func (c *claimer) idleAt() time.Time {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.UntilIdle || c.held > 0 || c.contended || c.heldBriefly() {
		return time.Time{}
	}
	return c.lookedAt.Add(max(c.postponedUntil.Sub(c.lookedAt), 0))
}
