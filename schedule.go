package pgwork

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pgwork/pgwork/internal/cron"
	"github.com/pgwork/pgwork/internal/store"
)

// Schedule makes one job for each tick, however many workers run. A fixed time that a clock change
// skips runs right after the gap, and one that it repeats runs once.
type Schedule struct {
	// Name identifies the schedule. Setting or declaring it again replaces it.
	Name string
	// Cron is five fields, a descriptor such as @daily, or @every and a duration.
	Cron string
	// Location is the time zone of Cron. The default is UTC.
	Location *time.Location
	// Backfill says which ticks run after downtime: each one missed in this window, up to the latest
	// 1,000. The latest missed tick always runs.
	Backfill time.Duration
	// Spec is the job. It can't have an At or parents.
	Spec Spec
	// StampPayload adds "_cron": {"ts": the tick, "backfilled": bool} to the payload, which must be
	// an object, as graphile-worker does.
	StampPayload bool
}

// SetSchedule stores a schedule that any worker fires, until it is removed. If its times are
// unchanged, so is its next tick.
func (q *Queue) SetSchedule(ctx context.Context, db DB, s Schedule) error {
	stored, err := s.encode()
	if err := cmp.Or(checkDB(db), err); err != nil {
		return err
	}
	return q.client.SetSchedule(ctx, db, stored)
}

// RemoveSchedule removes a schedule and leaves its jobs. It returns [ErrNotFound] if there is none.
func (q *Queue) RemoveSchedule(ctx context.Context, db DB, name string) error {
	if err := cmp.Or(checkDB(db), checkName("schedule name", name)); err != nil {
		return err
	}
	removed, err := q.client.RemoveSchedule(ctx, db, name)
	if err == nil && !removed {
		return fmt.Errorf("%w: schedule %q", ErrNotFound, name)
	}
	return err
}

func (s Schedule) encode() (store.NewSchedule, error) {
	stored := store.NewSchedule{Schedule: store.Schedule{Name: s.Name, Cron: s.Cron, Backfill: s.Backfill, Stamp: s.StampPayload}}
	refuse := func(field string, problem any) (store.NewSchedule, error) {
		return stored, invalid("schedule %q: %s: %s", s.Name, field, strings.TrimPrefix(fmt.Sprint(problem), ErrInvalid.Error()+": "))
	}
	err := checkName("schedule name", s.Name)
	if err != nil {
		return stored, err
	}
	if stored.Zone, err = cron.ZoneName(s.Location); err != nil {
		return refuse("Location", err)
	}
	times, err := cron.Parse(s.Cron, stored.Zone)
	if err := cmp.Or(err, checkName("expression", s.Cron)); err != nil {
		return refuse("Cron", err)
	}
	stored.Next = times.Next
	if stored.Job, err = s.Spec.encode(); err != nil {
		return refuse("Spec", err)
	}
	switch o := s.Spec.options; {
	case s.Backfill < 0:
		return refuse("Backfill", "it is negative")
	case o != nil && (!o.At.IsZero() || len(o.Parents) > 0):
		return refuse("Spec", "it can't have an At or parents")
	case s.StampPayload && (s.Spec.payload[0] != '{' || len(s.Spec.payload) > maxPayloadBytes-100):
		return refuse("StampPayload", "the payload must be an object, with room for the stamp")
	}
	return stored, nil
}

// declareSchedules sorts them, so that workers that start together lock them in one order.
func declareSchedules(schedules []Schedule) ([]store.NewSchedule, error) {
	var declared []store.NewSchedule
	for i, s := range slices.SortedFunc(slices.Values(schedules), func(a, b Schedule) int { return cmp.Compare(a.Name, b.Name) }) {
		stored, err := s.encode()
		if err != nil {
			return nil, err
		} else if i > 0 && declared[i-1].Name == s.Name {
			return nil, invalid("schedule %q is declared twice", s.Name)
		}
		declared = append(declared, stored)
	}
	return declared, nil
}

// ticker fires due schedules for one worker.
type ticker struct {
	queue *Queue
	store *store.Worker
	// failedAt is when a schedule that can't fire was last logged. It stays due.
	failedAt time.Time
}

func (t *ticker) fire(ctx context.Context, floor time.Time) (int, error) {
	due, now, err := t.store.DueSchedules(ctx, floor)
	if err != nil {
		return 0, err
	}
	var firings []store.Firing
	parsed := map[[2]string]*cron.Schedule{}
	budget := maxPayloadBytes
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
	return t.store.Fire(ctx, firings)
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
