package pgwork

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/pgwork/pgwork/internal/bounds"
	"github.com/pgwork/pgwork/internal/cron"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/planner"
	"github.com/pgwork/pgwork/internal/store"
)

// schedulePage is how many schedules fire in one transaction.
const schedulePage = 500

// ticker fires due schedules for one worker.
type ticker struct {
	queue *Queue
	store *store.Worker
	// failedAt is when a schedule that can't fire was last logged. It stays due.
	failedAt time.Time
}

func (t *ticker) fire(ctx context.Context, floor time.Time) (int, error) {
	due, now, err := t.store.DueSchedules(ctx, floor, schedulePage, planner.MaxBytes)
	if err != nil {
		return 0, err
	}
	var firings []store.Firing
	parsed := map[[2]string]*cron.Schedule{}
	budget := bounds.MaxPayloadBytes
	for _, s := range due {
		f, err := t.firing(ctx, s, now, parsed, &budget)
		if err == nil {
			firings = append(firings, f)
		} else if time.Since(t.failedAt) > time.Minute {
			t.failedAt = time.Now()
			t.queue.logger.Error("pgwork: a schedule can't fire on this worker", "schedule", s.Name, "error", err)
		}
		if budget <= 0 {
			break
		}
	}
	if len(firings) == 0 {
		return 0, nil
	}
	return t.enqueue(ctx, firings)
}

// enqueue fires schedules. One whose key an application has locked is singled out, and stays due.
func (t *ticker) enqueue(ctx context.Context, firings []store.Firing) (int, error) {
	moved, err := t.store.Fire(ctx, firings)
	if !errors.Is(err, engine.ErrLocked) {
		return moved, err
	} else if len(firings) == 1 {
		return 0, nil
	}
	if moved, err = t.enqueue(ctx, firings[:len(firings)/2]); err != nil {
		return moved, err
	}
	rest, err := t.enqueue(ctx, firings[len(firings)/2:])
	return moved + rest, err
}

// firing makes a schedule's due ticks, until they have used up a budget of bytes.
func (t *ticker) firing(
	ctx context.Context, s store.Schedule, now time.Time, parsed map[[2]string]*cron.Schedule, budget *int,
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

	ticks, next := times.Due(s.NextAt, now, s.Backfill)
	var specs []Spec
	for i, tick := range ticks {
		if *budget <= 0 {
			next = tick
			break
		}
		spec := template.with(func(o *options) { o.Tick = tick })
		if s.Stamp {
			spec.payload = stamped(spec.payload, tick, i < len(ticks)-1 || now.Sub(tick) >= time.Minute)
		}
		specs = append(specs, spec)
		*budget -= len(spec.payload) + len(s.Job.Options) + 500
	}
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
