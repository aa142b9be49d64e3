package store

import "context"

// noStatementTimeout is for calls that take a page of bounded size. A timeout that was too short for
// the smallest page would stop their work for good.
const noStatementTimeout = `set local statement_timeout = 0`

// Sweep implements [engine.Store].
func (w *Worker) Sweep(ctx context.Context) (more bool, err error) {
	tx := w.begin()
	tx.queue(noStatementTimeout)
	tx.queue(`set local lock_timeout = '100ms'`)
	tx.call("*", "sweep_expired", nil).QueryRow(into(&more))
	tx.call("true", "redeclare_tasks", append(w.taskArgs(), arg{"worker_id", w.id}))
	lapsed := w.queueLapsed(tx)
	if err := tx.commit(ctx); err != nil {
		return false, err
	}
	return more, w.redeclare(ctx, lapsed)
}
