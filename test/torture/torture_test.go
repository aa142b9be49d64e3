package torture

import (
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestMain(m *testing.M) {
	RunIfChild()
	os.Exit(m.Run())
}

func TestShortTortureRun(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "torture-")
	require.NoError(t, err)
	report, err := Run(t.Context(), Config{Seed: 1, Jobs: 7000, Mixed: 1000, Faults: len(faultKinds), Dir: dir, Progress: t.Output()})
	t.Logf("a run that fails leaves its history in %s\n%s", dir, report)
	require.NoError(t, err)
	require.Empty(t, report.Broken())
	require.Empty(t, report.Idle())
	require.Len(t, report.Faults, len(faultKinds))
	require.GreaterOrEqual(t, report.Jobs, 7000)
	require.Less(t, report.Bulk, report.Jobs/2)
	require.Greater(t, report.Groups, 1000)
	require.NoError(t, os.RemoveAll(dir))
}

// The other mutants take too long for every test run: make torture ARGS='-mutants .' runs them all.
func TestABrokenBuildIsCaught(t *testing.T) {
	t.Parallel()
	mutant := Mutants[slices.IndexFunc(Mutants, func(m Mutant) bool { return m.Name == "lane-never-busy" })]
	report, err := Run(t.Context(), Config{Seed: 1, Jobs: 2000, Mixed: 400, Dir: t.TempDir(), Mutant: &mutant, Progress: t.Output()})
	require.NoError(t, err)
	assert.Contains(t, report.Broken(), "lane-order")
}

func TestEveryMutantStillChangesTheSchema(t *testing.T) {
	sound, err := (*Mutant)(nil).schema()
	require.NoError(t, err)
	for _, m := range Mutants {
		broken, err := m.schema()
		assert.NoError(t, err)
		assert.False(t, sound == broken, m.Name)
	}
}

func TestASeedFixesTheFaults(t *testing.T) {
	nodes := []*node{{name: "a"}, {name: "b"}}
	plan := func(seed uint64) (faults []string) {
		for _, f := range planFaults(seed, 100, nodes) {
			faults = append(faults, f.name+" "+f.node.name+" "+f.lasts.String())
		}
		return faults
	}
	assert.Len(t, plan(1), 100)
	assert.Equal(t, plan(1), plan(1))
	assert.NotEqual(t, plan(1), plan(2))
}
