package engine

import (
	"context"
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

// Task is one kind of job that an engine runs.
type Task struct {
	Name string
	// BatchSize is the most jobs that one run takes, at least 1.
	BatchSize int
	// Timeout bounds a run, unless it is 0.
	Timeout time.Duration
	// Run sets the Outcome of each job, even if it leaves by [runtime.Goexit]. It doesn't panic.
	Run func(ctx context.Context, jobs []*Job)
}

func (t *Task) batched() bool { return t.BatchSize > 1 }

// Job is a claimed job, from its claim until its outcome is stored.
type Job struct {
	*planner.Stream
	planner.Position
	Lease int64
	// Address is the store's hint of where the job lies.
	Address   int64
	RunAt     time.Time
	CreatedAt time.Time
	Payload   []byte
	Lane      string
	// Attempt is the number of this run, from 1.
	Attempt int
	Crashes CrashRecord
	// Details holds the rarer fields of a pgwork.JobInfo as JSON, or is nil.
	Details []byte
	Outcome Outcome

	task          *Task
	lease         *lease
	limited       bool
	returning     bool
	suspectWeight int
	outcomeBytes  int
	refused       bool // its outcome was replaced by the reason why
}

// bytes is about how much of a claim's byte budget the job takes.
func (j *Job) bytes() int { return len(j.Payload) + len(j.Lane) + len(j.Details) }

// CrashRecord says what the crashes that a job was in call for. The schema counts them.
type CrashRecord uint8

// The records, from the best to the worst.
const (
	NoCrashes CrashRecord = iota
	Crashed
	// Each further crash narrows the suspects down. They fill half of a worker's slots, then a quarter,
	// and then run one at a time.
	Suspect
	LikelySuspect
	PrimeSuspect
	// LastChance runs beside nothing at all, and is dead if the worker crashes again.
	LastChance
)

// Kind says what happened to a job on its worker. The schema's job_ending decides what follows.
type Kind uint8

// The kinds of outcome.
const (
	Returned    Kind = iota // it never started
	Interrupted             // it failed after the worker had ended its context
	Succeeded
	Failed
	FailedPermanently
	Snoozed
	GroupSnoozed
)

// Outcome is what to store about a run.
type Outcome struct {
	Kind Kind
	// Completed says that the handler's own transaction decides whether the job succeeded.
	Completed bool
	// Delay is the time until the next run, if there is one.
	Delay time.Duration
	// Report is nil for an outcome with nothing more to say.
	Report *Report
}

// Report is the part of an outcome that most outcomes lack.
type Report struct {
	// Error is stored. Logged stands for it in the log, where no payload may appear.
	Error, Logged string
	// Result is JSON, or empty.
	Result string
	// Then is enqueued if the job turns out to have succeeded.
	Then []NewJob
}

// NewJob is a job to enqueue. Its payload and options are JSON; the options may be empty.
type NewJob struct {
	Task, Payload, Options string
	// Key and HasParents repeat those options that can make an enqueue wait.
	Key        string
	HasParents bool
}

// Key is a job's key, which belongs to a task.
type Key struct{ Name, Task string }

// rowBytes is what a job's row takes beside its payload and options.
const rowBytes = 100

// bytes is about how much storing the outcome writes.
func (o *Outcome) bytes() (n int) {
	if o.Report == nil {
		return 0
	}
	for _, j := range o.Report.Then {
		n += rowBytes + len(j.Payload) + len(j.Options)
	}
	return n + len(o.Report.Error) + len(o.Report.Result)
}
