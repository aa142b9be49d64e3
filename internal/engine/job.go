package engine

import (
	"cmp"
	"context"
	"time"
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

// Job is a claimed job, from its claim until its outcome is stored.
type Job struct {
	*Stream
	Position
	Lease int64
	// Address is the store's hint of where the job lies.
	Address   int64
	RunAt     time.Time
	CreatedAt time.Time
	Payload   []byte
	// Details is nil for a job that has none.
	Details *Details
	Outcome Outcome

	task      *Task
	lease     *lease
	limited   bool
	returning bool
}

// Details are the parts of a job that most jobs lack.
type Details struct {
	Attempts        int
	Crashes         int
	MaxAttempts     int
	Lane            string
	Key             string
	Meta            map[string]string
	Tick            time.Time
	Parents         int
	ParentsDead     int
	ParentsCanceled int
	Errors          []AttemptError
	// Bytes is the size of all this as it was read.
	Bytes int
}

// AttemptError is how an earlier attempt failed.
type AttemptError struct {
	Attempt int       `json:"attempt"`
	At      time.Time `json:"at"`
	Error   string    `json:"error"`
}

// Attempt is the number of this run, from 1.
func (j *Job) Attempt() int {
	if j.Details == nil {
		return 1
	}
	return j.Details.Attempts + 1
}

// Bytes is about how much of a claim's byte budget the job takes.
func (j *Job) Bytes() int {
	if j.Details == nil {
		return len(j.Payload)
	}
	return len(j.Payload) + j.Details.Bytes
}

func (j *Job) crashes() int {
	if j.Details == nil {
		return 0
	}
	return j.Details.Crashes
}

// Ending says how a job left its worker.
type Ending uint8

// The endings. Only Succeeded, Failed and Dead spend an attempt.
const (
	Returned Ending = iota // never started
	Interrupted
	Succeeded
	Failed
	Dead
	Snoozed
	GroupSnoozed
)

// Outcome is what to store about a run.
type Outcome struct {
	Ending Ending
	// Indirect says that the job can't simply be deleted, even if it succeeded and isn't kept.
	Indirect bool
	// Completed says that the handler's own transaction decides whether the job succeeded.
	Completed bool
	// Delay is the time until the next run.
	Delay time.Duration
	// Keep is how long the job stays if it turns out to have succeeded.
	Keep time.Duration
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
}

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
