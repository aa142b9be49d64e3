package admin

import (
	"context"
	"fmt"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/store"
)

const (
	maxRelated   = 100
	maxStepChars = 4096
)

// Detail is a whole job and what stands around it.
type Detail struct {
	Job *pgwork.JobInfo `json:"job"`
	// Why says in a sentence what a waiting job waits for. It is "" for any other.
	Why string `json:"why,omitempty"`
	// Worker is the ID of the [Worker] that holds the job.
	Worker string `json:"worker,omitempty"`
	// Steps are those with a stored result, by name.
	Steps Some[Step] `json:"steps"`
	// Parents are summaries of the jobs that it still waits for, and Children of those that still wait
	// for it. A job and its key's successor are among them.
	Parents  Some[*pgwork.JobInfo] `json:"parents"`
	Children Some[*pgwork.JobInfo] `json:"children"`
}

// Some is up to 100 items of a list.
type Some[T any] struct {
	Items []T `json:"items"`
	// More says that the list has others.
	More bool `json:"more,omitempty"`
}

func some[T any](items []T) Some[T] {
	return Some[T]{items[:min(len(items), maxRelated)], len(items) > maxRelated}
}

// Step is what [pgwork.Step] stored.
type Step struct {
	Name string `json:"name"`
	// Result is JSON, unless Cut says that it was cut at 4,096 characters.
	Result string `json:"result"`
	Cut    bool   `json:"cut,omitempty"`
}

// surroundings is the row of surroundings.sql.
type surroundings struct {
	Parents, Children []int64
	Worker            string
	LaneHead          int64
	Paused            bool
	SnoozedUntil      *time.Time
	Handled, Limited  bool
}

// Detail returns a job with its payload, or [pgwork.ErrNotFound].
func (c *Client) Detail(ctx context.Context, id int64) (*Detail, error) {
	return read(ctx, c, func(s session) (*Detail, error) {
		jobs, err := s.load(ctx, store.InfoColumns, Filter{}, []int64{id})
		if err != nil {
			return nil, err
		} else if len(jobs) == 0 {
			return nil, fmt.Errorf("%w: job %d", pgwork.ErrNotFound, id)
		}
		a := args{"id": id, "limit": maxRelated + 1, "chars": maxStepChars}
		around, err := record[surroundings](ctx, s, statement("surroundings"), a)
		if err != nil {
			return nil, err
		}
		steps, err := records[Step](ctx, s, statement("steps"), a)
		if err != nil {
			return nil, err
		}
		parents, err := s.load(ctx, store.SummaryColumns, Filter{}, around.Parents)
		if err != nil {
			return nil, err
		}
		children, err := s.load(ctx, store.SummaryColumns, Filter{}, around.Children)
		return &Detail{jobs[0], around.why(jobs[0], parents), around.Worker, some(steps), some(parents), some(children)}, err
	})
}

func (a surroundings) why(job *pgwork.JobInfo, parents []*pgwork.JobInfo) string {
	switch job.State {
	case pgwork.StateScheduled:
		if job.Attempt > 0 {
			return "It is waiting to be retried."
		}
		return "Its run time has not come."
	case pgwork.StateBlocked:
		return a.whyBlocked(job, parents)
	case pgwork.StateReady:
		return a.whyReady()
	}
	return ""
}

func (a surroundings) whyBlocked(job *pgwork.JobInfo, parents []*pgwork.JobInfo) string {
	for _, parent := range parents {
		if parent.State == pgwork.StateDead || parent.State == pgwork.StateCanceled {
			return fmt.Sprintf("It waits for job %d, which is %s: retry that job, or cancel this one.", parent.ID, parent.State)
		}
	}
	switch {
	case len(parents) > 0:
		return fmt.Sprintf("It waits for job %d, which is %s.", parents[0].ID, parents[0].State)
	case a.LaneHead != 0 && a.LaneHead != job.ID:
		return fmt.Sprintf("It waits in its lane, where job %d is first.", a.LaneHead)
	}
	return "Nothing is ahead of it, and it becomes ready as soon as any worker runs."
}

func (a surroundings) whyReady() string {
	switch {
	case a.Paused:
		return "Its task is paused."
	case !a.Handled:
		return "No live worker handles its task."
	case a.SnoozedUntil != nil:
		return "Its group is snoozed until " + a.SnoozedUntil.UTC().Format(time.RFC3339) + "."
	case a.Limited:
		return "It waits for a free worker, and for the limit on its task or group to allow it."
	}
	return "It waits for a free worker."
}
