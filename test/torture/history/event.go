// Package history is the record of a torture run: what each process was about to do, what it saw,
// and what the database held at the end.
package history

import "time"

// Time is microseconds since the Unix epoch. Every process and server of a run shares one clock.
type Time int64

// Now returns the present.
func Now() Time { return Time(time.Now().UnixMicro()) }

// Add returns t moved by d.
func (t Time) Add(d time.Duration) Time { return t + Time(d.Microseconds()) }

const (
	// Lease is the lease of every worker.
	Lease = 2 * time.Second
	// LongestFault is how long any fault may last.
	LongestFault = 6 * Lease
)

// Kind says what an [Event] records, and so which of its fields are set.
type Kind string

// What producers record.
const (
	// Begin comes before transaction Tx enqueues Jobs, or N bulk jobs.
	Begin Kind = "begin"
	// Commit comes before Tx sends its commit, with the Receipts of its Jobs and the job, Ref, that it canceled.
	Commit Kind = "commit"
	// Ack says that the commit of Tx was answered. With no Ack, the outcome is unknown.
	Ack Kind = "ack"
)

// What workers record.
const (
	// Worker says that this process is now the worker of node Name, with N slots.
	Worker Kind = "worker"
	// Bulk says that the bulk jobs Refs ran. N is the most attempts that any of them had spent.
	Bulk Kind = "bulk"
	// Start begins Run, which is attempt N of job ID, whose payload holds Refs. Claim is its claim's stamp.
	Start Kind = "start"
	// Stepped says that the step of Run returned N.
	Stepped Kind = "stepped"
	// Completing comes before Run commits a transaction in which it called Complete.
	Completing Kind = "completing"
	// End comes before Run returns its Outcome. Then is when it last saw its context live, if ever.
	End Kind = "end"
	// Tick says that job ID ran for the tick of schedule Name at Then. Claim is as for Start.
	Tick Kind = "tick"
	// Stall says that the process stood still from Then on.
	Stall Kind = "stall"
	// Trouble is an error, Text, that no fault explains. Any process can record one.
	Trouble Kind = "trouble"
)

// What the coordinator records.
const (
	// Limits says that Rules are all the rules, since a transaction that began at Then.
	Limits Kind = "limits"
	// Schedule says that schedule Name ticks every Per.
	Schedule Kind = "schedule"
	// Fault says that fault Name was done from Then on to node Text or, with none, to them all.
	Fault Kind = "fault"
	// Loss says that the primary has stopped, and that its successor may lack any commit since Then.
	Loss Kind = "loss"
	// Calm says that the faults are over.
	Calm Kind = "calm"
	// Crashed says that job ID was found dead of crashes, and was retried.
	Crashed Kind = "crashed"
)

// What the database holds at the end.
const (
	// Ledger says that Tx committed: it is a row that Tx inserted.
	Ledger Kind = "ledger"
	// Effect is a row that a handler of job Ref inserted in the transaction given to Complete.
	Effect Kind = "effect"
	// Claim says that node Name claimed job ID at the time Claim, in a transaction that began at Then.
	// Claims of bulk jobs aren't recorded.
	Claim Kind = "claim"
	// Stored says that the outcome of the canary ID was stored at Then.
	Stored Kind = "stored"
	// Row is job ID with the payload Ref, still there in state Name, with N attempts spent and the last error Text.
	Row Kind = "row"
	// Leftover says that there are N rows of a sort, Name, of which there should be none.
	Leftover Kind = "leftover"
)

// Outcome is how a run ended.
type Outcome string

// The outcomes. An error counts as Failed only if the run's context was live.
const (
	Succeeded   Outcome = "succeeded"
	Failed      Outcome = "failed"
	Snoozed     Outcome = "snoozed"
	Interrupted Outcome = "interrupted"
)

// Event is one line of a history.
type Event struct {
	Kind     Kind            `json:"kind"`
	At       Time            `json:"at"`
	Process  int64           `json:"process,omitzero"`
	Tx       int64           `json:"tx,omitzero"`
	Run      int64           `json:"run,omitzero"`
	ID       int64           `json:"id,omitzero"`
	Ref      int64           `json:"ref,omitzero"`
	Refs     []int64         `json:"refs,omitzero"`
	Name     string          `json:"name,omitzero"`
	N        int64           `json:"n,omitzero"`
	Then     Time            `json:"then,omitzero"`
	Claim    Time            `json:"claim,omitzero"`
	Per      time.Duration   `json:"per,omitzero"`
	Outcome  Outcome         `json:"outcome,omitzero"`
	Text     string          `json:"text,omitzero"`
	Jobs     []Job           `json:"jobs,omitzero"`
	Receipts []Receipt       `json:"receipts,omitzero"`
	Rules    map[string]Rule `json:"rules,omitzero"` // by "task:NAME" or "group:NAME"
}

// Rule is a limit. A zero field is no limit.
type Rule struct {
	Concurrency int           `json:"concurrency,omitzero"`
	Rate        int           `json:"rate,omitzero"`
	Per         time.Duration `json:"per,omitzero"`
}

// Receipt is what an enqueue answered.
type Receipt struct {
	ID       int64 `json:"id"`
	Existing bool  `json:"existing,omitzero"`
}

// Canary is the task of jobs that nothing holds back, and that every worker handles.
const Canary = "canary"

// MaxBulk is the most bulk jobs in a transaction. The ref of each is Tx*MaxBulk plus its index.
const MaxBulk = 1000

// KeyMode is how a job uses its key.
type KeyMode string

// The key modes. Append is add_job with an array for a payload.
const (
	Unique    KeyMode = "unique"
	UniqueFor KeyMode = "unique-for"
	Debounce  KeyMode = "debounce"
	Throttle  KeyMode = "throttle"
	Append    KeyMode = "append"
)

// UniqueWindow is the duration given to UniqueFor.
const UniqueWindow = 3 * time.Second

// DoomedAttempts is the MaxAttempts of a doomed job.
const DoomedAttempts = 2

// Job is how a job is enqueued and what its handler is to do. It is also the job's payload.
type Job struct {
	// Ref names the job before the queue has given it an id.
	Ref           int64         `json:"ref"`
	Task          string        `json:"task"`
	Priority      int           `json:"priority,omitzero"`
	Delay         time.Duration `json:"delay,omitzero"`
	Lane          string        `json:"lane,omitzero"`
	Group         string        `json:"group,omitzero"`
	Key           string        `json:"key,omitzero"`
	Mode          KeyMode       `json:"mode,omitzero"`
	After         []int64       `json:"after,omitzero"`          // refs
	AfterFinished []int64       `json:"after_finished,omitzero"` // refs

	// Padding is how many bytes are added to the payload.
	Padding int `json:"padding,omitzero"`

	Work time.Duration `json:"work,omitzero"`
	// SnoozeUntil makes each run before it snooze.
	SnoozeUntil Time `json:"snooze_until,omitzero"`
	// Fails is how many attempts fail. If Doomed, all do.
	Fails    int  `json:"fails,omitzero"`
	Doomed   bool `json:"doomed,omitzero"`
	Step     bool `json:"step,omitzero"`
	Complete bool `json:"complete,omitzero"`
	// Then is enqueued by this job's success.
	Then *Job `json:"then,omitzero"`
}
