package main

import (
	"encoding/json"
	"fmt"
	"os"
	"slices"
)

type figureKey struct {
	scenario string
	metric   metric
}

// A figure is one system's measurements of one thing, over all rounds.
type figure struct {
	Median float64   `json:"median"`
	Runs   []float64 `json:"runs"`
	Capped bool      `json:"capped,omitempty"`
}

// results holds each system's figures by its name.
type results map[figureKey]map[string]figure

func (r results) add(scenario, system string, s sample) {
	for m, value := range s.values {
		key := figureKey{scenario, m}
		if r[key] == nil {
			r[key] = map[string]figure{}
		}
		f := r[key][system]
		f.Runs, f.Capped = append(f.Runs, value), f.Capped || s.capped
		sorted := slices.Sorted(slices.Values(f.Runs))
		f.Median = (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
		r[key][system] = f
	}
}

type report struct {
	Environment string   `json:"environment"`
	Rounds      int      `json:"rounds"`
	Scale       float64  `json:"scale"`
	Cap         string   `json:"cap"`
	Systems     []string `json:"systems"`
	Lines       []line   `json:"lines"`
}

// A line is a row with its figures and its verdict.
type line struct {
	Scenario string            `json:"scenario"`
	Metric   string            `json:"metric"`
	Title    string            `json:"title"`
	Unit     string            `json:"unit"`
	Figures  map[string]figure `json:"figures"`
	Ratio    float64           `json:"ratio,omitempty"` // above 1, pgwork is the better
	Against  string            `json:"against,omitempty"`
	Target   string            `json:"target,omitempty"`
	Met      *bool             `json:"met,omitempty"` // nil if there is nothing to judge by
}

func newReport(cfg *config, environment string, measured results) report {
	r := report{Environment: environment, Rounds: cfg.rounds, Scale: cfg.scale, Cap: cfg.limit.String()}
	for _, sys := range cfg.systems {
		r.Systems = append(r.Systems, sys.name)
	}
	add := func(scenario string, rows ...row) {
		for _, row := range rows {
			if l := measured.judge(scenario, row); len(l.Figures) > 0 {
				r.Lines = append(r.Lines, l)
			}
		}
	}
	for _, sc := range cfg.scenarios {
		add(sc.name, sc.rows...)
	}
	if cfg.baseline > 0 {
		measured.add("baseline", ours, sample{values: map[metric]float64{worked: cfg.baseline}})
		add(plainRate.scenario, row{title: "plain drain against an earlier build", metric: worked, ratio: 0.95, own: figureKey{"baseline", worked}})
	}
	return r
}

func (r results) judge(scenario string, row row) line {
	m := row.metric
	l := line{Scenario: scenario, Metric: m.name, Title: row.title, Unit: m.unit, Figures: r[figureKey{scenario, m}]}
	mine, measured := l.Figures[ours]
	if !measured {
		return l
	}
	// advantage is how many times better pgwork's figure is than another.
	advantage := func(other float64) float64 {
		if m.lowerIsBetter {
			return other / mine.Median
		}
		return mine.Median / other
	}
	compare := func(name string, other figure) {
		if mine.Median > 0 && other.Median > 0 && (l.Against == "" || advantage(other.Median) < l.Ratio) {
			l.Ratio, l.Against = advantage(other.Median), name
		}
	}
	if row.own.scenario != "" {
		compare("own "+row.own.scenario, r[row.own][ours])
	} else {
		for _, peer := range systems[1:] {
			compare(peer.name, l.Figures[peer.name])
		}
	}
	switch {
	case row.bound > 0 && m.lowerIsBetter:
		l.Target, l.Met = "≤ "+number(row.bound), new(mine.Median <= row.bound)
	case row.bound > 0:
		l.Target, l.Met = "≥ "+number(row.bound), new(mine.Median >= row.bound)
	case row.ratio > 0:
		l.Target = fmt.Sprintf("%gx", row.ratio)
		if l.Against != "" {
			l.Met = new(l.Ratio >= row.ratio)
		}
	}
	return l
}

func readBaseline(path string) (float64, error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return 0, err
	}
	var earlier report
	if err := json.Unmarshal(text, &earlier); err != nil {
		return 0, err
	}
	for _, l := range earlier.Lines {
		if f, ok := l.Figures[ours]; ok && l.Scenario == plainRate.scenario && l.Metric == plainRate.metric.name {
			return f.Median, nil
		}
	}
	return 0, fmt.Errorf("it has no figure for %s in the scenario %s", ours, plainRate.scenario)
}
