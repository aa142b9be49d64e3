package admin

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/pgwork/pgwork"
)

const (
	// countedJobs is about the most jobs that Stats counts one by one.
	countedJobs = 200_000
	// sampledPages is how much of the table an estimate rests on.
	sampledPages = 1500
	// probedHeads is about the most priorities and groups whose first job Stats looks at.
	probedHeads = 1000
)

// Tally is a number of jobs.
type Tally struct {
	N int64 `json:"n"`
	// Estimate says that there were too many to count.
	Estimate bool `json:"estimate,omitempty"`
}

// Add returns the sum, which is an estimate if either is.
func (t Tally) Add(other Tally) Tally { return Tally{t.N + other.N, t.Estimate || other.Estimate} }

// String returns the number, after a ~ if it is an estimate.
func (t Tally) String() string {
	if t.Estimate {
		return "~" + strconv.FormatInt(t.N, 10)
	}
	return strconv.FormatInt(t.N, 10)
}

// TaskStats is how one task stands.
type TaskStats struct {
	Task   string `json:"task"`
	Paused bool   `json:"paused"`
	// Workers is how many live workers handle the task.
	Workers int `json:"workers"`
	// Succeeded and Failed count the attempts of the last hour, as far as workers have reported them.
	Succeeded int64 `json:"succeeded_last_hour"`
	Failed    int64 `json:"failed_last_hour"`
	// PerSecond is the rate of successes over this minute and the one before.
	PerSecond float64 `json:"per_second"`
	// Counts has an entry for every state.
	Counts map[pgwork.State]Tally `json:"counts" db:"-"`
	// OldestReady is the longest that a ready job has been ready. It may fall short where the count of
	// ready jobs is an estimate and they are spread over very many groups.
	OldestReady time.Duration `json:"oldest_ready_ns" db:"-"`
}

// tallyRow is a row of counts.sql, sample.sql or oldest_ready.sql.
type tallyRow struct {
	Task       string
	State      pgwork.State
	Jobs       int64
	Estimate   bool
	ReadySince *time.Time
}

// Stats describes, in order of name, each task that has jobs, a live worker, a pause or activity in
// the last hour. Its cost doesn't grow with the number of jobs: large counts are estimated from a
// sample of the table.
func (c *Client) Stats(ctx context.Context) ([]TaskStats, error) {
	return read(ctx, c, func(s session) ([]TaskStats, error) {
		table, err := record[struct {
			Now   time.Time
			Pages int64
		}](ctx, s, statement("pages"), nil)
		if err != nil {
			return nil, err
		}
		ranges, err := column[string](ctx, s, statement("ranges"), nil)
		if err != nil {
			return nil, err
		}
		tasks := sortedSet(ranges)
		stats, err := records[TaskStats](ctx, s, statement("tasks"), args{"tasks": tasks})
		if err != nil {
			return nil, err
		}
		counted, err := records[tallyRow](ctx, s, statement("counts"),
			args{"tasks": tasks, "cap": countCap(table.Pages, len(ranges))})
		if err != nil {
			return nil, err
		}
		estimated, err := s.estimate(ctx, counted, table.Pages)
		if err != nil {
			return nil, err
		}
		addTallies(stats, counted, estimated, table.Now)
		return stats, nil
	})
}

// countCap is how many jobs are counted in each range. A small table is counted whole.
func countCap(pages int64, ranges int) int {
	if pages <= 4*sampledPages {
		return 10 * countedJobs
	}
	return max(100, countedJobs/max(ranges, 2))
}

// estimate returns what a sample says of the counts that reached their cap.
func (s session) estimate(ctx context.Context, counted []tallyRow, pages int64) ([]tallyRow, error) {
	capped := slices.DeleteFunc(slices.Clone(counted), func(row tallyRow) bool { return !row.Estimate })
	if len(capped) == 0 {
		return nil, nil
	}
	var backlogs []string
	for _, row := range capped {
		if row.State == pgwork.StateReady {
			backlogs = append(backlogs, row.Task)
		}
	}
	heads, err := records[tallyRow](ctx, s, statement("oldest_ready"),
		args{"tasks": backlogs, "depth": max(10, probedHeads/max(len(backlogs), 1))})
	if err != nil {
		return nil, err
	}
	sample, err := records[tallyRow](ctx, s, statement("sample"), args{"percent": min(100, 100*sampledPages/float64(pages))})
	return append(heads, sample...), err
}

func addTallies(stats []TaskStats, counted, estimated []tallyRow, now time.Time) {
	byTask := map[string]*TaskStats{}
	for i := range stats {
		byTask[stats[i].Task] = &stats[i]
		stats[i].Counts = map[pgwork.State]Tally{}
		for _, state := range States() {
			stats[i].Counts[state] = Tally{}
		}
	}
	for i, row := range slices.Concat(counted, estimated) {
		task := byTask[row.Task]
		switch tally, known := task.Counts[row.State]; {
		case known && i < len(counted):
			task.Counts[row.State] = tally.Add(Tally{row.Jobs, row.Estimate})
		case tally.Estimate:
			task.Counts[row.State] = Tally{max(tally.N, roughly(row.Jobs)), true}
		}
		if row.ReadySince != nil {
			task.OldestReady = max(task.OldestReady, now.Sub(*row.ReadySince))
		}
	}
}

// roughly rounds to two significant digits, as many as a sample can vouch for.
func roughly(n int64) int64 {
	unit := int64(1)
	for n/unit >= 100 {
		unit *= 10
	}
	return (n + unit/2) / unit * unit
}
