package main

import (
	"fmt"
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
	Revisions   []string `json:"revisions,omitempty"` // those of Systems that -against added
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

	// RevisionRatios is like Ratio, for each revision by its name. No target depends on it.
	RevisionRatios map[string]float64 `json:"revision_ratios,omitempty"`
}

func newReport(cfg *config, environment string, measured results) report {
	r := report{Environment: environment, Rounds: cfg.rounds, Scale: cfg.scale, Cap: cfg.limit.String()}
	for _, sys := range cfg.systems {
		r.Systems = append(r.Systems, sys.name)
		if sys.isRevision() {
			r.Revisions = append(r.Revisions, sys.name)
		}
	}
	for _, sc := range cfg.scenarios {
		for _, row := range sc.rows {
			if l := measured.judge(sc.name, row, r.Revisions); len(l.Figures) > 0 {
				r.Lines = append(r.Lines, l)
			}
		}
	}
	return r
}

func (r results) judge(scenario string, row row, revisions []string) line {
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
	l.RevisionRatios = map[string]float64{}
	for _, name := range revisions {
		if other := l.Figures[name]; mine.Median > 0 && other.Median > 0 {
			l.RevisionRatios[name] = advantage(other.Median)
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
