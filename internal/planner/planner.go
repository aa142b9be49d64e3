// Package planner decides which streams a worker claims from, and how much from each: by priority,
// then by turns among groups, then by age. It does no I/O and reads no clock.
//
// A worker asks for a [Survey], tells the planner what that found, and asks for a [Plan]. After the
// claim it tells the plan what came of it. All that the planner knows is a hint, which the next
// survey corrects.
package planner

import (
	"cmp"
	"math"
	"time"
)

const (
	// MaxJobs and MaxBytes bound one claim.
	MaxJobs  = 5000
	MaxBytes = 8 << 20
	// noPriority is worse than any job's.
	noPriority int64 = math.MaxInt32 + 1
)

// Stream names the ready jobs of one task, priority and group, which run oldest first.
type Stream struct {
	Task     string
	Priority int64
	Group    string
}

// Position is a job's place in its stream.
type Position struct {
	DueAt time.Time
	ID    int64
}

// Compare orders positions, oldest first.
func (p Position) Compare(q Position) int {
	return cmp.Or(p.DueAt.Compare(q.DueAt), cmp.Compare(p.ID, q.ID))
}

// Head is a stream's first free job.
type Head struct {
	Stream
	Position
}

// Survey asks for up to Page streams after each of After, with a priority below Below.
type Survey struct {
	After []Stream
	Below int64
	Page  int
}

// Demand is what a worker can take, in runs of a handler.
type Demand struct {
	Slots int
	// Room is how many of the slots may go to limited jobs, which are not claimed ahead.
	Room int
}

// Pick asks for up to Quota jobs of a stream, from a position on.
type Pick struct {
	Stream
	From  Position
	Quota int
}

// Claim is a request for jobs. Room bounds those of them that a limit governs. The job that
// reaches MaxBytes is the last.
type Claim struct {
	Picks                 []Pick
	Total, Room, MaxBytes int
	// Order numbers the picks from 1, job by job, in the order in which limits are to be shared.
	// It is nil for a single pick.
	Order []int32
}

// Result is what one pick of a claim came to.
type Result struct {
	Jobs, Bytes int
	Last        Position
	// Limit is nil unless a limit, a pause or a snooze governs the stream.
	Limit *Limit
}

// Limit is what a limit did to a pick.
type Limit struct {
	// Granted is the quota that was left to the pick.
	Granted int `json:"granted"`
	// Spent is "task" or "group" if that may start nothing now.
	Spent string `json:"spent"`
	// Wait is the seconds until it may, or 0 if that takes the end of a job.
	Wait float64 `json:"wait"`
}

// Planner is one worker's view of the streams that have jobs. It is not safe for concurrent use.
type Planner struct {
	batchSizes map[string]int // by task
	maxJobs    int            // as many as fitted MaxBytes last time

	streams map[Stream]*stream
	byKey   map[turnKey]*turn
	turns   []*turn // by priority; within one, the longest unserved first
	emptied []*stream
	// unlisted holds, for each task whose survey filled its page, the last stream listed.
	unlisted map[string]Stream

	waits       map[scope]wait
	longestWait time.Duration
}

// New returns a planner for the tasks whose batch sizes are given. It asks again for jobs that a
// limit has refused after longestWait at most, since a limit may change without notice.
func New(batchSizes map[string]int, longestWait time.Duration) *Planner {
	return &Planner{
		batchSizes: batchSizes, maxJobs: MaxJobs, longestWait: longestWait,
		streams: map[Stream]*stream{}, byKey: map[turnKey]*turn{}, unlisted: map[string]Stream{}, waits: map[scope]wait{},
	}
}

// ClaimFailed makes the next claim a single job, in case the last was too much for the network.
func (p *Planner) ClaimFailed() { p.maxJobs = 1 }
