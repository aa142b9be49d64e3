package engine

import (
	"context"
	"errors"
	"time"

	"github.com/pgwork/pgwork/internal/planner"
)

// Store is the database, as one worker sees it. A call that fails may still have taken effect, and
// is made again unless its error is a [FatalError]. Every time here is on the database's clock.
// A call takes as long as it makes progress, and gives up by itself when it doesn't.
//
// A floor hides what fell due before it, and so spares a call the dead rows of earlier ones.
type Store interface {
	// Register announces the worker before any other call.
	Register(ctx context.Context) error
	// Look surveys streams and says when upkeep falls due.
	Look(ctx context.Context, s planner.Survey, floor time.Time) (Outlook, error)
	// Promote makes due jobs ready, and returns how many. With urgentToo it also searches a backlog
	// of them for better priorities.
	Promote(ctx context.Context, tasks []string, floor time.Time, urgentToo bool) (int, error)
	// Advance moves lanes, children and keys on.
	Advance(ctx context.Context, floor time.Time) (Advanced, error)
	// ApplyLimitChanges acts on rules that have changed, and returns how many.
	ApplyLimitChanges(ctx context.Context) (int, error)
	// Peek returns the first free jobs of each pick, at most total in all, and locks nothing.
	Peek(ctx context.Context, picks []planner.Pick, total int) ([][]planner.Position, error)
	// Claim takes jobs under new leases, and returns what each pick yielded.
	Claim(ctx context.Context, c planner.Claim) ([]Yield, error)
	// CountCrash counts a crash against a job before it runs. It is false if the job is locked or lost.
	CountCrash(ctx context.Context, job *Job) (bool, error)
	// Canceled returns those of the running jobs that were canceled or deleted.
	Canceled(ctx context.Context, ids []int64) ([]int64, error)
	// Settle stores outcomes, and removes the closing leases unless a pending job carries them.
	// After [ErrLocked] or [ErrRefused] it has stored nothing. It waits in line for the keys in
	// "await", for a few seconds at most, and for nothing else.
	Settle(ctx context.Context, jobs []*Job, closing []int64, await []Key) (Settled, error)
	// KeyHolders returns for each key a number that stands for the transaction that holds it, or 0.
	KeyHolders(ctx context.Context, keys []Key) ([]int64, error)
	// Renew extends leases. Unless claimAge is 0, it also extends those of a claim that was sent that long ago.
	Renew(ctx context.Context, leases []int64, claimAge time.Duration) (Renewal, error)
	// Heartbeat says that the worker is alive, and records activity.
	Heartbeat(ctx context.Context, activity []Activity) error
	// Rescue frees the jobs of leases that expired before a time.
	Rescue(ctx context.Context, expiredBefore time.Time) (Rescued, error)
	// Sweep removes a page of what has expired, and reports whether more may be waiting. It also puts
	// this worker's declarations in place of those of newer workers that are gone.
	Sweep(ctx context.Context) (more bool, err error)
	// Unregister records the last activity and removes the worker.
	Unregister(ctx context.Context, activity []Activity) error
}

var (
	// ErrLocked says that a call gave way to another transaction's lock.
	ErrLocked = errors.New("a lock was in the way")
	// ErrRefused says that the database will never take a call's arguments.
	ErrRefused = errors.New("the database refused it")
)

// FatalError marks an error that waiting can't mend.
type FatalError struct{ Err error }

func (e *FatalError) Error() string { return e.Err.Error() }
func (e *FatalError) Unwrap() error { return e.Err }

// Outlook answers [Store.Look].
type Outlook struct {
	planner.Findings
	Due Due
	Now time.Time
	// Cost is the time that the server spent.
	Cost time.Duration
	// Guessed is what the survey's guess yielded, or nil if that claim wasn't made.
	Guessed []Yield
}

// Due says when each kind of upkeep is next needed. A zero time is never.
type Due struct {
	Schedule, Job, Marker, LimitChange time.Time
	// JobTasks are the tasks whose jobs are due now. They and Job come from the planner, not the store.
	JobTasks []string
}

func (d Due) all() []time.Time { return []time.Time{d.Schedule, d.Job, d.Marker, d.LimitChange} }
func (d Due) first() time.Time { return planner.Earliest(d.all()...) }

// Advanced answers [Store.Advance].
type Advanced struct {
	Markers int
	// Busy says that another worker was advancing, so nothing was done.
	Busy bool
	// Woken is as in [Settled].
	Woken *string
}

// Yield is what one pick of a claim came to.
type Yield struct {
	// Jobs are oldest first.
	Jobs  []*Job
	Limit *planner.Limit
}

// Settled answers [Store.Settle].
type Settled struct {
	// Pending jobs were locked, and should be sent again.
	Pending []*Job
	// Failed jobs are to be retried, and Dead ones are not.
	Failed, Dead []*Job
	// Woken is the task that has new jobs: "" for any, and nil for none.
	Woken *string
	// Marked says that there may be upkeep to do.
	Marked bool
}

// Renewal answers [Store.Renew]. A lease in neither list was locked.
type Renewal struct{ Renewed, Lost []int64 }

// Activity is what a worker did for one task since it last said.
type Activity struct {
	Task              string
	Succeeded, Failed int64
	MaxLag            time.Duration
}

// Rescued answers [Store.Rescue].
type Rescued struct {
	Jobs   int
	Now    time.Time
	Uptime time.Duration
	// Frozen is how many transactions of expired workers were ended.
	Frozen int
	// Expired says that some lease has expired by Now.
	Expired bool
}
