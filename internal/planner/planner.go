// Package planner decides which streams a worker claims from, and how much from each: by priority,
// then by turns among groups, then by age. It does no I/O and reads no clock.
//
// A worker asks for a [Survey], tells the planner what that found, and asks for a [Plan]. After the
// claim it tells the plan what came of it. The database says whose turn it is, so all that the planner
// keeps between surveys is which tasks are worth a look, and where to resume reading.
//
// Times named dbNow, and all those of positions and findings, are on the database's clock.
package planner

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// MaxJobs and MaxBytes bound one claim.
const (
	MaxJobs  = 5000
	MaxBytes = 8 << 20
)

// Stream names the ready jobs of one task, priority and group, which run oldest first.
type Stream struct {
	Task     string
	Priority int64
	Group    string
}

// Position is a job's place in its stream, or a turn's in its line.
type Position struct {
	DueAt time.Time
	ID    int64
}

// Compare orders positions, oldest first.
func (p Position) Compare(q Position) int {
	return cmp.Or(p.DueAt.Compare(q.DueAt), cmp.Compare(p.ID, q.ID))
}

// Demand is what a worker can take, in runs of a handler.
type Demand struct {
	Slots int
	// Room is how many of the slots may go to limited jobs, which are not claimed ahead.
	Room int
}

// Planner is one worker's view of the work that there is. It is not safe for concurrent use.
type Planner struct {
	tasks       map[string]*task
	names       []string // sorted
	longestWait time.Duration
	maxJobs     int // as many as fitted MaxBytes last time

	// turns are what the last survey found and no claim has used up, in the order to be served.
	turns []*turn
	// incomplete says that a survey would find more than those.
	incomplete bool
	// lastSole is the stream that had the last claim to itself, if it has no group and no limit.
	lastSole *stream
	// onlyLimited says that limits governed all of the last claim, so claiming ahead would yield nothing.
	onlyLimited bool
	// share is how many jobs each group could take in the last such claim, up to limitedShare.
	share    int
	mostRoom int // that the worker has had
	// passingOver says that most groups in the last claim turned out to be held, as after a bulk
	// enqueue for such groups. Claims then put off many at a time, and serve the newest turns meanwhile.
	passingOver bool
}

type task struct {
	batchSize int
	levels    map[int64]*level // by priority
	// Unless activeUntil is zero, every survey includes the task; otherwise only a poll does. The first
	// survey after that time that reads from the start resets it, since a busy worker may look late.
	activeUntil     time.Time
	jobDue, turnDue time.Time
	// hadWork says that its last survey found some, and setAside that a limit has kept it waiting since.
	hadWork, setAside bool
	limited           bool
	wait              wait
}

// New returns a planner for the tasks whose batch sizes are given. It asks again for a task that a
// limit has refused after longestWait at most, since a limit may change without notice.
func New(batchSizes map[string]int, longestWait time.Duration) *Planner {
	p := &Planner{tasks: map[string]*task{}, names: slices.Sorted(maps.Keys(batchSizes)), longestWait: longestWait, maxJobs: MaxJobs, share: 1}
	for name, size := range batchSizes {
		p.tasks[name] = &task{batchSize: size, levels: map[int64]*level{}}
	}
	return p
}

// ClaimFailed makes the next claim a single job, in case the last was too much for the network.
func (p *Planner) ClaimFailed() { p.maxJobs = 1 }

// Earliest treats the zero time as never.
func Earliest(times ...time.Time) (first time.Time) {
	for _, t := range times {
		if !t.IsZero() && (first.IsZero() || t.Before(first)) {
			first = t
		}
	}
	return first
}
