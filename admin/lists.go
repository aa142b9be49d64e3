package admin

import (
	"context"
	"strings"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/store"
)

// Worker is a call of Work that has been heard from within its lease.
type Worker struct {
	ID          string    `json:"id"`
	Host        string    `json:"host"`
	PID         int       `json:"pid"`
	Tasks       []string  `json:"tasks"`
	Schedules   []string  `json:"schedules"`
	Concurrency int       `json:"concurrency"`
	StartedAt   time.Time `json:"started_at"`
	SeenAt      time.Time `json:"seen_at"`
	// Running is how many jobs it holds, with those that it is about to start or has just finished.
	Running int `json:"running"`
	// Jobs are the 20 that it has held longest.
	Jobs []HeldJob `json:"jobs"`
}

// HeldJob is a job in a worker's hands.
type HeldJob struct {
	ID        int64     `json:"id"`
	Task      string    `json:"task"`
	ClaimedAt time.Time `json:"claimed_at"`
}

// Workers returns the live workers, by host and process.
func (c *Client) Workers(ctx context.Context) ([]Worker, error) {
	return readRecords[Worker](ctx, c, "workers", args{"jobs": 20})
}

// Limit is a rule set by [pgwork.Queue.LimitTask] or [pgwork.Queue.LimitGroup].
type Limit struct {
	// Scope is "task" or "group".
	Scope       string        `json:"scope"`
	Name        string        `json:"name"`
	Concurrency int           `json:"concurrency,omitempty"`
	Rate        int           `json:"rate,omitempty"`
	Per         time.Duration `json:"per_ns,omitempty"`
	// Running is how many jobs of exactly this name workers hold, so it is 0 for a pattern.
	Running int `json:"running"`
}

// Limits returns a page of the rules, by scope and name.
func (c *Client) Limits(ctx context.Context, opts PageOptions) (Page[Limit], error) {
	if err := checkText(opts.After); err != nil {
		return Page[Limit]{}, err
	}
	scope, name, _ := strings.Cut(opts.After, ":")
	limits, err := readRecords[Limit](ctx, c, "limits", args{"scope": scope, "name": name, "limit": opts.limit() + 1})
	return pageOf(limits, opts.limit(), func(l Limit) string { return l.Scope + ":" + l.Name }), err
}

// Schedule is a stored [pgwork.Schedule].
type Schedule struct {
	Name     string        `json:"name"`
	Cron     string        `json:"cron"`
	Zone     string        `json:"zone"`
	Task     string        `json:"task"`
	Backfill time.Duration `json:"backfill_ns,omitempty"`
	// NextAt is the next tick to fire. It lies in the past if no worker was there to fire it, or none could.
	NextAt time.Time `json:"next_at"`
	// Declared says that it comes from WorkOptions, so only workers that declare it fire it.
	Declared bool `json:"declared"`
	// Active says that a live worker would fire it.
	Active bool `json:"active"`
	// Failures counts the tries in a row at which it couldn't fire, and LastError says why not.
	Failures  int    `json:"failures,omitempty"`
	LastError string `json:"last_error,omitempty"`
	// RetryAt is the next try. It is nil unless there are Failures.
	RetryAt *time.Time `json:"retry_at,omitempty"`
}

// Schedules returns a page of the schedules, by name.
func (c *Client) Schedules(ctx context.Context, opts PageOptions) (Page[Schedule], error) {
	if err := checkText(opts.After); err != nil {
		return Page[Schedule]{}, err
	}
	schedules, err := readRecords[Schedule](ctx, c, "schedules", args{"after": opts.After, "limit": opts.limit() + 1})
	return pageOf(schedules, opts.limit(), func(s Schedule) string { return s.Name }), err
}

// Lane is a lane in which jobs wait for their turn.
type Lane struct {
	Name string `json:"name"`
	// Head is the summary of the job that the others wait for. Its State, RunAt and LastError say why
	// they do. It is nil if that job was deleted and its handler has yet to return.
	Head *pgwork.JobInfo `json:"head"`
	// Waiting counts the jobs behind it. Counting stops at 1,000, which is then an estimate.
	Waiting Tally `json:"waiting"`
}

// BlockedLanes returns a page of the lanes that have jobs behind their first, by name. Among very many
// lanes of one job each, a page may be Partial.
func (c *Client) BlockedLanes(ctx context.Context, opts PageOptions) (Page[Lane], error) {
	const maxWaiting, lanesSearched = 1000, 4000
	if err := checkText(opts.After); err != nil {
		return Page[Lane]{}, err
	}
	return read(ctx, c, func(s session) (page Page[Lane], err error) {
		rows, err := records[struct {
			Name          string
			Head, Waiting int64
			Last          bool
		}](ctx, s, statement("lanes"), args{"after": opts.After, "limit": opts.limit(), "cap": maxWaiting, "depth": lanesSearched})
		if err != nil {
			return page, err
		}
		var ids []int64
		for _, row := range rows {
			ids = append(ids, row.Head)
		}
		jobs, err := s.load(ctx, store.SummaryColumns, Filter{}, ids)
		heads := map[int64]*pgwork.JobInfo{}
		for _, job := range jobs {
			heads[job.ID] = job
		}
		for _, row := range rows {
			if row.Waiting > 0 {
				page.Items = append(page.Items, Lane{row.Name, heads[row.Head], Tally{row.Waiting, row.Waiting == maxWaiting}})
			}
			if row.Last {
				page.Next, page.Partial = row.Name, len(page.Items) < opts.limit()
			}
		}
		return page, err
	})
}
