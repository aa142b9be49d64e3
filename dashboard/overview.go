package dashboard

import (
	"cmp"
	"net/http"
	"slices"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

type period struct {
	Name   string
	length time.Duration
}

var periods = []period{{"1h", time.Hour}, {"6h", 6 * time.Hour}, {"24h", 24 * time.Hour}}

// shownStates are those with a tile and a column. Succeeded jobs are mostly gone, so their count says little.
var shownStates = []pgwork.State{
	pgwork.StateReady, pgwork.StateRunning, pgwork.StateScheduled, pgwork.StateBlocked, pgwork.StateDead, pgwork.StateCanceled,
}

type overview struct {
	Task    string // "" for all
	Period  period
	Periods []period
	States  []pgwork.State
	Totals  map[pgwork.State]admin.Tally
	Charts  []chart
	Tasks   []admin.TaskStats
	// Stalled are the tasks whose ready jobs nobody will start.
	Stalled   []admin.TaskStats
	Estimated bool
}

func (s *server) overview(r *http.Request) (reply, error) {
	o := overview{Task: r.Form.Get("task"), Periods: periods, States: shownStates, Totals: map[pgwork.State]admin.Tally{}}
	chosen := slices.IndexFunc(periods, func(p period) bool { return p.Name == cmp.Or(r.Form.Get("period"), "1h") })
	if chosen < 0 {
		return nil, badInput("The period %q is not 1h, 6h or 24h.", r.Form.Get("period"))
	}
	o.Period = periods[chosen]
	minutes, err := s.admin.History(r.Context(), o.Task, o.Period.length)
	if err != nil {
		return nil, err
	}
	o.Charts = charts(minutes)

	stats, err := s.admin.Stats(r.Context())
	if err != nil {
		return nil, err
	}
	for _, task := range stats {
		if o.Task != "" && task.Task != o.Task {
			continue
		}
		o.Tasks = append(o.Tasks, task)
		for _, state := range shownStates {
			o.Totals[state] = o.Totals[state].Add(task.Counts[state])
			o.Estimated = o.Estimated || task.Counts[state].Estimate
		}
		if task.Counts[pgwork.StateReady].N > 0 && (task.Paused || task.Workers == 0) && len(o.Stalled) < 5 {
			o.Stalled = append(o.Stalled, task)
		}
	}
	return show(s, http.StatusOK, "overview", o), nil
}
