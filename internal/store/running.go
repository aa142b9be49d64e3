package store

import (
	"cmp"
	"context"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgtype"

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

// JobsWithSteps implements [engine.StepStore].
func (w *Worker) JobsWithSteps(ctx context.Context, lease int64) ([]int64, error) {
	ids, err := result[[]int64](ctx, w, "jobs_with_steps", []arg{{"lease_id", lease}})
	if err == nil && ids == nil {
		return nil, engine.ErrClaimLost
	}
	return ids, err
}

// ReadSteps implements [engine.StepStore].
func (w *Worker) ReadSteps(ctx context.Context, job *engine.Job) (map[string]string, error) {
	var (
		steps       = map[string]string{}
		name, value pgtype.Text
		ours        bool
	)
	tx := w.begin()
	tx.call("name, result::text", "read_steps", []arg{{"of_job", job.ID}, {"lease_id", job.Lease}}).Query(func(rows pgx.Rows) error {
		_, err := pgx.ForEachRow(rows, []any{&name, &value}, func() error {
			if ours = true; name.Valid {
				steps[name.String] = value.String
			}
			return nil
		})
		return err
	})
	if err := tx.commit(ctx); err != nil || !ours {
		return nil, cmp.Or(err, engine.ErrClaimLost)
	}
	return steps, nil
}

// StoreSteps implements [engine.StepStore].
func (w *Worker) StoreSteps(ctx context.Context, steps []engine.Step) ([]bool, error) {
	numbers, err := result[[]int64](ctx, w, "store_steps", []arg{
		{"ids", column(steps, func(s engine.Step) int64 { return s.Job.ID })},
		{"leases", column(steps, func(s engine.Step) int64 { return s.Job.Lease })},
		{"names", column(steps, func(s engine.Step) string { return s.Name })},
		{"results::text[]::json[]", column(steps, func(s engine.Step) string { return w.encoding.escape(s.Result) })},
	})
	stored := make([]bool, len(steps))
	for _, n := range numbers {
		stored[n-1] = true
	}
	return stored, err
}
