package pgwork

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/pgwork/pgwork/internal/cron"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/planner"
	"github.com/pgwork/pgwork/internal/store"
)

// One pass is one transaction, and has these bounds.
const (
	passSchedules = 500
	passTicks     = 2000
	// passTime is when a pass takes up no further schedule, as other upkeep waits for it.
	passTime = 250 * time.Millisecond
	// middlewareTime leaves a pass the time to record that a middleware hangs.
	middlewareTime = 5 * time.Second
)

// ticker fires due schedules for one worker. One that can't fire is postponed, with its error, and
// so makes way for the others.
type ticker struct {
	queue *Queue
	store *store.Worker
	// failed holds the schedules that this worker postponed. It passes over each once, so that a worker
	// that can fire it, having the time zone or another middleware, gets there first.
	failed   map[string]bool
	loggedAt time.Time
}

// fire returns how many schedules it moved on or postponed.
func (t *ticker) fire(ctx context.Context, floor time.Time) (int, error) {
	due, now, err := t.store.DueSchedules(ctx, floor, passSchedules, planner.MaxBytes)
	if err != nil {
		return 0, err
	}
	var (
		firings  []store.Firing
		misfires []store.Misfire
		bytes    int
	)
	parsed := map[[2]string]*cron.Schedule{}
	stopAt := time.Now().Add(passTime)
	for _, s := range due {
		if t.failed[s.Name] {
			delete(t.failed, s.Name)
			continue
		}
		size := len(s.Job.Payload) + len(s.Job.Options) + 1
		share := max(min(passTicks, planner.MaxBytes/size)/len(due), 1)
		if f, err := t.firing(ctx, s, now, share, parsed); err != nil {
			misfires = append(misfires, t.misfire(s, err))
		} else {
			firings, bytes = append(firings, f), bytes+size*len(f.Ticks)
		}
		if bytes >= planner.MaxBytes || time.Now().After(stopAt) {
			break
		}
	}
	var moved, postponed int
	if len(misfires) > 0 {
		postponed, err = t.store.Postpone(ctx, misfires)
	}
	if len(firings) > 0 && err == nil {
		moved, err = t.enqueue(ctx, firings, time.Now().Add(passTime))
	}
	return moved + postponed, err
}

// enqueue fires schedules. It singles out and postpones any whose job the database refuses, or
// whose key an application has locked.
func (t *ticker) enqueue(ctx context.Context, firings []store.Firing, stopAt time.Time) (int, error) {
	moved, err := t.store.Fire(ctx, firings)
	if !errors.Is(err, engine.ErrLocked) && !errors.Is(err, engine.ErrRefused) {
		return moved, err
	} else if len(firings) == 1 {
		return t.store.Postpone(ctx, []store.Misfire{t.misfire(firings[0].Schedule, err)})
	}
	if moved, err = t.enqueue(ctx, firings[:len(firings)/2], stopAt); err != nil || time.Now().After(stopAt) {
		return moved, err
	}
	rest, err := t.enqueue(ctx, firings[len(firings)/2:], stopAt)
	return moved + rest, err
}

func (t *ticker) misfire(s store.Schedule, err error) store.Misfire {
	if !errors.Is(err, engine.ErrLocked) { // a lock passes, and is the same for every worker
		t.failed[s.Name] = true
		if time.Since(t.loggedAt) > time.Minute {
			t.loggedAt = time.Now()
			t.queue.logger.Error("pgwork: a schedule can't fire on this worker", "schedule", s.Name, "error", err)
		}
	}
	return store.Misfire{Schedule: s, Error: storable(err.Error())}
}

// firing makes up to a page of a schedule's due ticks.
func (t *ticker) firing(
	ctx context.Context, s store.Schedule, now time.Time, page int, parsed map[[2]string]*cron.Schedule,
) (f store.Firing, err error) {
	times := parsed[[2]string{s.Cron, s.Zone}]
	if times == nil {
		if times, err = cron.Parse(s.Cron, s.Zone); err != nil {
			return f, err
		}
		parsed[[2]string{s.Cron, s.Zone}] = times
	}
	template := Spec{task: s.Job.Task, payload: s.Job.Payload}
	if err := json.Unmarshal([]byte(cmp.Or(s.Job.Options, "{}")), &template.options); err != nil {
		return f, err
	}

	ticks, next := times.Due(s.NextAt, now, s.Backfill, page)
	specs := make([]Spec, len(ticks))
	for i, tick := range ticks {
		specs[i] = template.with(func(o *options) { o.Tick = tick })
		if s.Stamp {
			specs[i].payload = stamped(template.payload, tick, !times.Next(tick).After(now) || now.Sub(tick) >= time.Minute)
		}
	}
	ctx, cancel := context.WithTimeout(ctx, middlewareTime)
	defer cancel()
	f.Schedule, f.NextAt = s, next
	f.Ticks, err = t.queue.prepare(ctx, specs)
	return f, err
}

// stamped adds to a marshalled object as text, which leaves the rest of it as it was.
func stamped(object string, tick time.Time, backfilled bool) string {
	members := strings.TrimSuffix(object, "}")
	if members != "{" {
		members += ","
	}
	return fmt.Sprintf(`%s"_cron":{"ts":"%s","backfilled":%t}}`, members, tick.UTC().Format("2006-01-02T15:04:05.000Z"), backfilled)
}
