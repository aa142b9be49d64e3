package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork/internal/engine"
)

// Promote implements [engine.Store].
func (w *Worker) Promote(ctx context.Context, tasks []string, floor time.Time, urgentToo bool) (int, error) {
	return result[int](ctx, w, "promote", []arg{{"tasks", tasks}, {"floor", floor}, {"urgent_too", urgentToo}})
}

// Advance implements [engine.Store].
func (w *Worker) Advance(ctx context.Context, floor time.Time) (engine.Advanced, error) {
	var markers pgtype.Int4
	var woken *string
	tx := w.begin()
	tx.call("markers, woken", "advance_and_tell", []arg{{"floor", floor}}).QueryRow(into(&markers, &woken))
	if err := tx.commit(ctx); err != nil {
		return engine.Advanced{}, err
	}
	return engine.Advanced{Markers: int(markers.Int32), Busy: !markers.Valid, Woken: woken}, nil
}

// ApplyLimitChanges implements [engine.Store].
func (w *Worker) ApplyLimitChanges(ctx context.Context) (int, error) {
	return result[int](ctx, w, "apply_limit_changes", nil)
}

// Rescue implements [engine.Store].
func (w *Worker) Rescue(ctx context.Context, expiredBefore time.Time) (r engine.Rescued, err error) {
	var started time.Time
	tx := w.begin()
	tx.queue(`select pgwork.end_frozen_calls($1), pgwork.rescue($1), pgwork.any_lease_expired(),
		pg_catalog.now(), pg_catalog.pg_postmaster_start_time()`,
		expiredBefore).QueryRow(into(&r.Frozen, &r.Jobs, &r.Expired, &r.Now, &started))
	err = tx.commit(ctx)
	r.Uptime = r.Now.Sub(started)
	return r, err
}
