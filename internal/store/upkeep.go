package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork/internal/engine"
)

// Promote implements [engine.Store].
func (w *Worker) Promote(ctx context.Context, floor time.Time, urgentToo bool) (int, error) {
	return result[int](ctx, w, "promote", []arg{{"tasks", w.taskNames}, {"floor", floor}, {"urgent_too", urgentToo}})
}

// Advance implements [engine.Store].
func (w *Worker) Advance(ctx context.Context, floor time.Time) (markers int, busy bool, err error) {
	n, err := result[pgtype.Int4](ctx, w, "advance", []arg{{"floor", floor}})
	return int(n.Int32), err == nil && !n.Valid, err
}

// Rescue implements [engine.Store].
func (w *Worker) Rescue(ctx context.Context, expiredBefore time.Time) (r engine.Rescued, err error) {
	var started time.Time
	tx := w.begin()
	tx.queue(`select pgwork.rescue($1), pg_catalog.now(), pg_catalog.pg_postmaster_start_time()`,
		expiredBefore).QueryRow(into(&r.Jobs, &r.Now, &started))
	err = tx.commit(ctx)
	r.Uptime = r.Now.Sub(started)
	return r, err
}
