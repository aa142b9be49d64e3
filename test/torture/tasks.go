package torture

import (
	"context"
	"strings"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/test/torture/history"
)

const (
	lease     = history.Lease
	tickEvery = time.Second
)

// Tasks whose payload is a [history.Job].
const (
	taskPlain  = "plain"
	taskKept   = "kept"
	taskBatch  = "batch"
	taskNarrow = "narrow" // under a concurrency limit
	taskRated  = "rated"  // under a rate limit
	taskCrowd  = "crowd"  // brief, and spread over thousands of groups, lanes and keys
)

// urgent is the priority of canaries, and of the jobs that hourly limits hold. All others have worse
// ones, so that a canary has only held jobs before it.
const urgent = -3

var (
	// A bulk job can't fail, so one attempt is enough however many crashes it meets.
	bulkTask      = pgwork.Task[int64]{Name: "bulk", MaxAttempts: 1}
	bulkBatchTask = pgwork.Task[int64]{Name: "bulk_batch", MaxAttempts: 1}
	tickTask      = pgwork.Task[string]{Name: "tick"}
	appendTask    = retried[[]history.Job]("append")
)

// retried returns a task that outages can't run out of attempts.
func retried[T any](name string) pgwork.Task[T] {
	task := pgwork.Task[T]{Name: name, MaxAttempts: 1000, Backoff: func(attempt int) time.Duration {
		return time.Duration(attempt%3) * 20 * time.Millisecond
	}}
	if name == taskKept {
		task.Keep = 500 * time.Millisecond
	}
	return task
}

func schedule(name string) pgwork.Schedule {
	return pgwork.Schedule{
		Name: name, Cron: "@every " + tickEvery.String(), Backfill: time.Hour, Spec: tickTask.With(name).Priority(-1),
	}
}

// The first schedule is stored, and the second is declared by every worker.
const storedSchedule, declaredSchedule = "stored", "declared"

// setSchedules sets the stored schedule, and tells the checker of both.
func setSchedules(ctx context.Context, q *pgwork.Queue, log *history.Log) error {
	for _, name := range []string{storedSchedule, declaredSchedule} {
		log.Add(history.Event{Kind: history.Schedule, Name: name, Per: tickEvery})
	}
	return q.SetSchedule(ctx, q.Pool(), schedule(storedSchedule))
}

// padded is a job's payload. Handlers decode only the plan.
type padded struct {
	history.Job
	Filler string `json:"filler,omitzero"`
}

// specOf needs the ids of the job's parents, by ref.
func specOf(j history.Job, ids map[int64]int64) pgwork.Spec {
	s := pgwork.Task[padded]{Name: j.Task}.With(padded{j, strings.Repeat("x", j.Padding)}).Priority(j.Priority).Delay(j.Delay)
	if j.Lane != "" {
		s = s.Lane(j.Lane)
	}
	if j.Group != "" {
		s = s.Group(j.Group)
	}
	if j.Doomed {
		s = s.MaxAttempts(history.DoomedAttempts)
	}
	idsOf := func(refs []int64) (found []int64) {
		for _, ref := range refs {
			found = append(found, ids[ref])
		}
		return found
	}
	s = s.After(idsOf(j.After)...).AfterFinished(idsOf(j.AfterFinished)...)
	switch j.Mode {
	case history.Unique:
		return s.Unique(j.Key)
	case history.UniqueFor:
		return s.UniqueFor(j.Key, history.UniqueWindow)
	case history.Debounce:
		return s.Debounce(j.Key)
	case history.Throttle:
		return s.Throttle(j.Key)
	default:
		return s
	}
}
