package engine

import (
	"context"
	"time"
)

// Store is the database, as one worker sees it. A call that fails may still have taken effect, and
// is made again unless its error is a [FatalError]. Every time here is on the database's clock.
type Store interface {
	// Register announces the worker before any other call.
	Register(ctx context.Context) error
	// Look surveys streams and says when upkeep falls due.
	Look(ctx context.Context, s Survey) (Outlook, error)
	// Promote makes due jobs ready, and returns how many.
	Promote(ctx context.Context, floor time.Time) (int, error)
	// Advance moves lanes, children and keys on. It is busy while another worker does so.
	Advance(ctx context.Context, floor time.Time) (markers int, busy bool, err error)
	// Peek returns the first free jobs of each pick, at most total in all, and locks nothing.
	Peek(ctx context.Context, picks []Pick, total int) ([][]Position, error)
	// Claim takes jobs under new leases, and returns what each pick yielded.
	Claim(ctx context.Context, c Claim) ([]Yield, error)
	// Accuse counts a crash against a job before it runs. It is false if the job is locked or lost.
	Accuse(ctx context.Context, job *Job) (bool, error)
	// Withdrawn returns those of the running jobs that were canceled or deleted.
	Withdrawn(ctx context.Context, ids []int64) ([]int64, error)
	// Settle stores outcomes, and removes the closing leases unless a pending job carries them.
	Settle(ctx context.Context, jobs []*Job, closing []int64) (Settled, error)
	// Renew extends leases, records activity, and returns the leases that are still this worker's.
	Renew(ctx context.Context, leases []int64, activity []Activity) ([]int64, error)
	// Upkeep rescues the jobs of leases that expired before a time, and removes
	// what has expired.
	Upkeep(ctx context.Context, expiredBefore time.Time) (Upkept, error)
	// Unregister records the last activity and removes the worker.
	Unregister(ctx context.Context, activity []Activity) error
}

// FatalError marks an error that waiting can't mend.
type FatalError struct{ Err error }

func (e *FatalError) Error() string { return e.Err.Error() }
func (e *FatalError) Unwrap() error { return e.Err }

// Survey asks for up to Page streams after each of After, with a priority below Below.
type Survey struct {
	After []Stream
	Below int64
	Page  int
	// Floor hides upkeep that fell due earlier, and with it the dead rows of past upkeep.
	Floor time.Time
	// Take spares an idle worker a round trip: if the survey finds just one stream, and no upkeep is
	// due, the store may go on to claim from it. The pick is left for it to fill in.
	Take *Claim
}

// Outlook answers a [Survey]. A zero due time is never.
type Outlook struct {
	// Heads are in order within each task.
	Heads                          []Head
	JobDue, MarkerDue, ScheduleDue time.Time
	Now                            time.Time
	// Cost is the time that the server spent.
	Cost time.Duration
	// Taken is what [Survey.Take] yielded, or nil.
	Taken *Yield
}

// Head is a stream's first free job.
type Head struct {
	Stream
	Position
}

// Pick asks for up to Quota jobs of a stream, from a position on.
type Pick struct {
	*Stream
	From  Position
	Quota int
}

// Claim is a request for jobs. Room bounds those of them that a limit governs. The job that
// reaches MaxBytes is the last.
type Claim struct {
	Picks                 []Pick
	Total, Room, MaxBytes int
	// Dealt numbers the picks from 1, job by job, in the order in which limits are to be shared.
	// It is nil for a single pick.
	Dealt []int32
}

// Yield is what one pick of a claim came to.
type Yield struct {
	Jobs []*Job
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

// Settled answers [Store.Settle].
type Settled struct {
	// Pending jobs were not stored, and should be sent again as [Outcome.Indirect].
	Pending []int64
	// Failed jobs were stored as failed or dead: no Complete or cancellation overruled that.
	Failed []*Job
	// Stirred says that there may be new work.
	Stirred bool
}

// Activity is what a worker did for one task since it last said.
type Activity struct {
	Task              string
	Succeeded, Failed int64
	MaxLag            time.Duration
}

// Upkept answers [Store.Upkeep].
type Upkept struct {
	Now     time.Time
	Uptime  time.Duration
	Rescued int
	// More says that expired rows remain.
	More bool
}
