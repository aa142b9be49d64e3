package main

import (
	"encoding/json"
	"encoding/xml"
	"io"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestMain(m *testing.M) {
	if os.Getenv(agentEnv) != "" {
		main()
		return
	}
	m.Run()
}

// runSmall runs the benchmark at a size that shows only that it works, and returns its report.
func runSmall(t *testing.T, args ...string) (r report) {
	t.Helper()
	dir := t.TempDir()
	args = append(args, "-scale=0.0002", "-cap=1m", "-out="+dir)
	require.NoError(t, run(t.Context(), args, io.Discard, t.Output()))
	read := func(name string) []byte {
		text, err := os.ReadFile(filepath.Join(dir, name))
		require.NoError(t, err)
		return text
	}
	require.NoError(t, json.Unmarshal(read("results.json"), &r))
	require.NoError(t, xml.Unmarshal(read("results.svg"), new(struct{})))
	require.Contains(t, string(read("results.md")), r.Lines[0].Title)
	return r
}

func TestEveryScenarioRunsOnPgwork(t *testing.T) {
	t.Parallel()
	reported := map[string]bool{}
	for _, l := range runSmall(t, "-systems=pgwork").Lines {
		reported[l.Title] = len(l.Figures[ours].Runs) > 0
	}
	for _, sc := range scenarios {
		for _, row := range sc.rows {
			assert.True(t, reported[row.title] || row.metric == peakMemory, row.title)
		}
	}
}

func TestPeersRun(t *testing.T) {
	t.Parallel()
	for _, l := range runSmall(t, "-run=^(failing|enqueue-in-tx)$").Lines {
		assert.Len(t, l.Figures, len(systems), l.Title)
		assert.NotNil(t, l.Met, l.Title)
	}
}

func TestARevisionRunsBesideTheWorkingTree(t *testing.T) {
	t.Parallel()
	r := runSmall(t, "-systems=pgwork", "-run=^(failing|groups)$", "-against=HEAD", "-against=@")
	require.Len(t, r.Revisions, 1, "both name one commit")
	require.Len(t, r.Lines, 2)
	for _, l := range r.Lines {
		assert.Positive(t, l.RevisionRatios[r.Revisions[0]], l.Title)
		assert.Empty(t, l.Against, "a revision is no peer")
	}
	assert.ErrorContains(t, run(t.Context(), []string{"-against=no-such-revision"}, io.Discard, io.Discard), "-against no-such-revision")
}

func TestAFixtureThatDoesNotFitExcusesOnlyARevision(t *testing.T) {
	t.Parallel()
	empty := pgtest.Pool(t, pgtest.Cluster(t).URL)
	fixture := holdGroup("held")
	assert.ErrorIs(t, fixture(&trial{db: empty, system: system{program: "agent"}}, t.Context()), errOtherSchema)
	err := fixture(&trial{db: empty, system: systems[0]}, t.Context())
	require.Error(t, err)
	assert.NotErrorIs(t, err, errOtherSchema)
}

func TestJudge(t *testing.T) {
	t.Parallel()
	measured := results{}
	add := func(scenario, system string, values ...float64) {
		for _, v := range values {
			measured.add(scenario, system, sample{values: map[metric]float64{worked: v, medianWait: v}})
		}
	}
	add("a", ours, 900, 100, 120)
	add("a", "river-tuned", 20, 40)
	add("a", "graphile-tuned", 60)
	add("a", "pgwork@earlier", 480)
	add("b", ours, 240)

	for name, c := range map[string]struct {
		row     row
		ratio   float64
		against string
		met     *bool
	}{
		"the faster peer counts":  {row{metric: worked, ratio: 2}, 2, "graphile-tuned", new(true)},
		"the quicker peer counts": {row{metric: medianWait, ratio: 1}, 0.25, "river-tuned", new(false)},
		"own figure":              {row{metric: worked, ratio: 0.8, own: figureKey{"b", worked}}, 0.5, "own b", new(false)},
		"own figure not run":      {row{metric: worked, ratio: 0.8, own: figureKey{"c", worked}}, 0, "", nil},
		"upper bound":             {row{metric: medianWait, bound: 100}, 0.25, "river-tuned", new(false)},
		"lower bound":             {row{metric: worked, bound: 100}, 2, "graphile-tuned", new(true)},
	} {
		l := measured.judge("a", c.row, []string{"pgwork@earlier"})
		assert.Equal(t, c.ratio, l.Ratio, name)
		assert.Equal(t, c.against, l.Against, name)
		assert.Equal(t, c.met, l.Met, name)
		assert.Equal(t, map[metric]float64{worked: 0.25, medianWait: 4}[c.row.metric], l.RevisionRatios["pgwork@earlier"], name)
	}
}

func TestMergeFindsARepeatedJob(t *testing.T) {
	t.Parallel()
	_, err := merge([]reply{{Count: 2, Seen: []byte{0b011}}, {Count: 1, Seen: []byte{0b010}}}, 3)
	require.EqualError(t, err, "3 runs covered only 2 jobs")
}

func TestNumber(t *testing.T) {
	t.Parallel()
	for value, want := range map[float64]string{0: "0", 0.01234: "0.0123", 12.34: "12.3", 999.9: "1,000", 1234567: "1,230,000"} {
		assert.Equal(t, want, number(value))
	}
}

func TestBadFlags(t *testing.T) {
	t.Parallel()
	for args, want := range map[string]string{
		"-run nothing": "matches none of [drain",
		"-systems (":   "missing closing )",
		"-scale 0":     "must be positive",
		"drain":        "choose scenarios with -run",
	} {
		_, err := parseFlags(strings.Fields(args), io.Discard)
		assert.ErrorContains(t, err, want)
	}
}
