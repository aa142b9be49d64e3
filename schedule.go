package pgwork

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/pgwork/pgwork/internal/bounds"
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
	// Backfill says which ticks run after downtime: each one missed in this window. The latest
	// missed tick always runs.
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
	case o != nil && !o.At.IsZero() || s.Spec.hasParents():
		return refuse("Spec", "it can't have an At or parents")
	case s.StampPayload && (s.Spec.payload[0] != '{' || len(s.Spec.payload) > bounds.MaxPayloadBytes-100):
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
