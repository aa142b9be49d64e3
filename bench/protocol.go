package main

import "time"

// Every producer and worker is a child process, an agent, so that all systems are started, timed
// and weighed alike. It reads a setup and then requests from standard input, as lines of JSON,
// and answers each with a reply. agent.go and graphile/agent.mjs are the two implementations.
// With -against the agent is built from another revision, so fields may be added but never renamed.

// setup configures an agent.
type setup struct {
	Library string // pgwork, river or graphile
	Tuned   bool
	URL     string
	Profile string // where to write a CPU profile

	Pool        int  // connections
	Concurrency int  // 0 leaves it to the library's default or tuning
	Tasks       int  // how many tasks the jobs are spread over
	Holder      bool // take jobs of the other task, and never finish them
	Mixed       bool // the table holds jobs that this worker has no handler for
	Quiet       bool // the worker is mostly idle, so tuning must not make it poll hard
	Pooler      bool // PgBouncer is in between

	Sleep      time.Duration // how long a handler takes,
	SleepEvery int           // or only every so-manyth one
	FailEvery  int           // every so-manyth job fails its only attempt
	Complete   bool          // handlers complete their job in a transaction
	Keep       bool          // succeeded jobs stay
	Telemetry  bool          // through the library's OpenTelemetry middleware
}

// batch describes jobs to enqueue. Lanes, groups and priorities are dealt round-robin.
type batch struct {
	Count int
	First int  // the first job's number
	Decoy bool // these jobs should never run, and have no numbers
	Other bool // of a task that workers have no handler for

	Priority   int
	Priorities int
	Lanes      int
	Groups     int
	Group      string // the name of the group, or the prefix of Groups names
	Keyed      bool
	Delay      time.Duration
	Bytes      int  // of padding in each payload
	Stamp      bool // workers record how long each job waited

	Clients int     // enqueue singly, from this many clients, instead of in bulk
	Rate    float64 // of single enqueues a second; 0 is flat out
	InTx    bool    // wrap each single enqueue in BEGIN and COMMIT
}

type request struct {
	Op    string // migrate, enqueue, work, progress, stop or report
	Batch batch
	Chunk int           // jobs in one bulk call
	Limit time.Duration // stop enqueueing after this long; 0 is never
}

type reply struct {
	Count  int             // jobs enqueued, or runs of numbered jobs so far
	Took   time.Duration   // to enqueue them
	Strays int             // runs of jobs with no number
	Seen   []byte          // a bit for each job number that ran
	Waits  []time.Duration // of stamped jobs
}

func (r reply) ran(n int) bool { return r.Seen[n/8]&(1<<(n%8)) != 0 }

type payload struct {
	N   int    `json:"n"`            // -1 for none
	At  int64  `json:"at,omitempty"` // microseconds on a clock that the system's agents share
	Pad string `json:"pad,omitempty"`
}
