package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5"
)

// Tasks and schedules are stored as the newest live worker declares them. A worker declares its own
// as it starts, and again when those that replaced them have lapsed.

func (w *Worker) taskArgs() []arg {
	return []arg{
		{"names", w.taskNames},
		{"max_attempts", column(w.Tasks, func(t Task) int { return t.MaxAttempts })},
		{"keeps", column(w.Tasks, func(t Task) time.Duration { return t.Keep })},
	}
}

// queueDeclaration replaces one revision of a schedule, or any if that is 0.
func (w *Worker) queueDeclaration(tx *pipeline, s NewSchedule, revision int64, since time.Time) {
	tx.call("true", "declare_schedule", append(s.args(since), arg{"worker_id", w.id}, arg{"replaces", nullIfZero(revision)}))
}

// A lapse is a stored declaration that this worker's should replace. Ticks after Since are owed.
type lapse struct {
	Name     string
	Revision int64
	Since    time.Time
}

// queueLapsed returns a map, by name, that the commit fills.
func (w *Worker) queueLapsed(tx *pipeline) map[string]*lapse {
	lapsed := map[string]*lapse{}
	if len(w.Schedules) > 0 {
		tx.call("name, revision, since", "lapsed_schedules", []arg{
			{"worker_id", w.id}, {"own_schedules", w.scheduleNames},
		}).Query(func(rows pgx.Rows) error {
			found, err := pgx.CollectRows(rows, pgx.RowToAddrOfStructByPos[lapse])
			for _, l := range found {
				lapsed[l.Name] = l
			}
			return err
		})
	}
	return lapsed
}

func (w *Worker) redeclare(ctx context.Context, lapsed map[string]*lapse) error {
	if len(lapsed) == 0 {
		return nil
	}
	tx := w.begin()
	for _, s := range w.Schedules {
		if l := lapsed[s.Name]; l != nil {
			w.queueDeclaration(tx, s, l.Revision, l.Since)
		}
	}
	return tx.commit(ctx)
}
