package store

import "context"

// Sweep implements [engine.Store].
func (w *Worker) Sweep(ctx context.Context) (more bool, err error) {
	tx := w.begin()
	tx.queue(`set local lock_timeout = '100ms'`)
	tx.call("*", "sweep_expired", nil).QueryRow(into(&more))
	tx.call("true", "redeclare_tasks", append(w.taskArgs(), arg{"worker_id", w.id}))
	lapsed := w.queueLapsed(tx)
	if err := tx.commit(ctx); err != nil {
		return false, err
	}
	return more, w.redeclare(ctx, lapsed)
}
