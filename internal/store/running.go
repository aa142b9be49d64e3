package store

import (
	"context"

	"github.com/pgwork/pgwork/internal/engine"
)

// CountCrash implements [engine.Store].
func (w *Worker) CountCrash(ctx context.Context, job *engine.Job) (bool, error) {
	return result[bool](ctx, w, "count_crash", []arg{{"job_id", job.ID}, {"lease_id", job.Lease}})
}

// Canceled implements [engine.Store].
func (w *Worker) Canceled(ctx context.Context, ids []int64) ([]int64, error) {
	return result[[]int64](ctx, w, "canceled_among", []arg{{"ids", ids}})
}

// Steps returns the stored results of a job's steps.
func (w *Worker) Steps(ctx context.Context, id int64) (map[string]string, error) {
	var names, results []string
	tx := w.begin()
	tx.call("array_agg(name), array_agg(result::text)", "stored_steps", []arg{{"of_job", id}}).QueryRow(into(&names, &results))
	if err := tx.commit(ctx); err != nil {
		return nil, err
	}
	steps := make(map[string]string, len(names))
	for i, name := range names {
		steps[name] = results[i]
	}
	return steps, nil
}

// StoreStep stores a step's result, or returns false if the job no longer has this lease.
func (w *Worker) StoreStep(ctx context.Context, job *engine.Job, name, value string) (bool, error) {
	return result[bool](ctx, w, "store_step", []arg{
		{"of_job", job.ID}, {"lease_id", job.Lease}, {"step_name", name}, {"step_result::text::json", value},
	})
}
