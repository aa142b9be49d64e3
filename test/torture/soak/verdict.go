package soak

import (
	"fmt"
	"slices"
	"time"
)

// Sample is the state of the run at one moment, and what happened since the one before.
type Sample struct {
	At       time.Duration
	Snapshot bool // as PostgreSQL sees it
	// Runs counts the jobs that handlers were given, and Jobs those in the table.
	Runs, Jobs int64
	// Heap is the live bytes of the process that holds the producer and the workers.
	Heap, Goroutines, Connections int64
	// Size is the bytes of all of the queue's tables and indexes.
	Size, DeadRows int64
	// Pickup and SlowPickup are the median and the 99th percentile from enqueue to start.
	Pickup, SlowPickup time.Duration
}

const header = "    at snapshot    runs  jobs heap KiB goroutines conns tables MiB dead rows p50 ms p99 ms"

// String returns a line of the printed table.
func (s Sample) String() string {
	return fmt.Sprintf("%6s %8t %7d %5d %8d %10d %5d %10.1f %9d %6.1f %6.1f", s.At, s.Snapshot, s.Runs, s.Jobs, s.Heap>>10,
		s.Goroutines, s.Connections, float64(s.Size)/(1<<20), s.DeadRows, s.Pickup.Seconds()*1e3, s.SlowPickup.Seconds()*1e3)
}

// Judge returns what is wrong with a whole run's samples. It compares the second halves of the
// three thirds: before, under and after the snapshot.
func Judge(all []Sample) (problems []string) {
	if len(all) != samples {
		return []string{fmt.Sprintf("there are %d samples, not %d", len(all), samples)}
	}
	const third = samples / 3
	before, under, after := all[third/2:third], all[third+third/2:2*third], all[2*third+third/2:]
	atMost := func(what string, got, limit int64) {
		if got > limit {
			problems = append(problems, fmt.Sprintf("%s: %d, over the limit of %d", what, got, limit))
		}
	}
	if slices.ContainsFunc(under, func(s Sample) bool { return !s.Snapshot }) {
		problems = append(problems, "the snapshot was not open")
	}

	runs := func(s Sample) int64 { return s.Runs }
	jobs := func(s Sample) int64 { return s.Jobs }
	heap := func(s Sample) int64 { return s.Heap }
	goroutines := func(s Sample) int64 { return s.Goroutines }
	deadRows := func(s Sample) int64 { return s.DeadRows }
	pickup := func(s Sample) int64 { return s.Pickup.Milliseconds() }
	slowPickup := func(s Sample) int64 { return s.SlowPickup.Milliseconds() }
	for name, later := range map[string][]Sample{"under the snapshot": under, "afterwards": after} {
		atMost("fall in runs "+name, median(before, runs)-median(later, runs), median(before, runs)/10)
		atMost("jobs waiting "+name, median(later, jobs), 2*median(before, jobs)+100)
		atMost("heap "+name, median(later, heap), median(before, heap)*5/4+512<<10)
		atMost("goroutines "+name, median(later, goroutines), median(before, goroutines)+10)
		atMost("median pick-up ms "+name, median(later, pickup), 3*median(before, pickup)+20)
		atMost("slow pick-up ms "+name, median(later, slowPickup), 1000)
	}
	// Beside the workers' own and the pool's, one connection holds the snapshot.
	connections := sorted(all, func(s Sample) int64 { return s.Connections })
	atMost("connections", connections[samples-1], 3*workers+poolSize+1)
	// Vacuum makes room in a file and doesn't shrink it, so to recover is to stop growing.
	atMost("table size afterwards", after[len(after)-1].Size, after[0].Size*21/20)
	atMost("dead rows afterwards", median(after, deadRows), median(under, deadRows)/3)
	slices.Sort(problems)
	return problems
}

func sorted(some []Sample, measure func(Sample) int64) (values []int64) {
	for _, s := range some {
		values = append(values, measure(s))
	}
	slices.Sort(values)
	return values
}

func median(some []Sample, measure func(Sample) int64) int64 {
	return sorted(some, measure)[len(some)/2]
}
