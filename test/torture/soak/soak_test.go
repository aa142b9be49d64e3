package soak

import (
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// steady is a run in which only the tables grow, and only under the snapshot.
func steady() (all []Sample) {
	s := Sample{Runs: 18000, Jobs: 90, Heap: 2 << 20, Goroutines: 23, Connections: 10, Size: 6 << 20, Pickup: 5 * time.Millisecond}
	for i := range samples {
		if s.Snapshot = i/(samples/3) == 1; s.Snapshot {
			s.Size, s.DeadRows = s.Size+10<<20, s.DeadRows+50_000
		} else {
			s.DeadRows = 2000
		}
		all = append(all, s)
	}
	return all
}

func TestVerdictObjectsToEachKindOfDecay(t *testing.T) {
	assert.Empty(t, Judge(steady()))
	assert.NotEmpty(t, Judge(steady()[:samples-1]))
	for problem, decay := range map[string]func(s *Sample, minute int64){
		"heap":             func(s *Sample, minute int64) { s.Heap += minute * 100 << 10 },
		"goroutines":       func(s *Sample, minute int64) { s.Goroutines += minute },
		"connections":      func(s *Sample, minute int64) { s.Connections += minute / 10 },
		"table size":       func(s *Sample, minute int64) { s.Size += minute * 5 << 20 },
		"dead rows":        func(s *Sample, minute int64) { s.DeadRows = minute * 50_000 },
		"jobs waiting":     func(s *Sample, minute int64) { s.Jobs += minute * 100 },
		"fall in runs":     func(s *Sample, minute int64) { s.Runs -= minute * 100 },
		"median pick-up":   func(s *Sample, _ int64) { s.Pickup += time.Duration(s.DeadRows) * time.Microsecond },
		"slow pick-up":     func(s *Sample, minute int64) { s.SlowPickup = time.Duration(minute) * 50 * time.Millisecond },
		"snapshot was not": func(s *Sample, _ int64) { s.Snapshot = false },
	} {
		all := steady()
		for i := range all {
			decay(&all[i], int64(i))
		}
		problems := Judge(all)
		require.NotEmpty(t, problems, problem)
		for _, got := range problems {
			assert.Contains(t, got, problem)
		}
	}
}

func TestSnapshotIsOpenForTheMiddleThird(t *testing.T) {
	all, err := Run(t.Context(), 3*time.Second, io.Discard)
	require.NoError(t, err)
	require.Len(t, all, samples)
	var runs int64
	for i, s := range all {
		assert.Equal(t, i/(samples/3) == 1, s.Snapshot, "sample %d", i)
		assert.Positive(t, min(s.Heap, s.Goroutines, s.Connections, s.Size), "sample %d", i)
		runs += s.Runs
	}
	assert.Positive(t, runs)
}
