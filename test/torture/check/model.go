package check

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/pgwork/pgwork/test/torture/history"
)

// never is later than anything in a history.
const never = history.Time(math.MaxInt64)

// stallGrace is how long a process that stood still gets to notice that its leases have ended.
const stallGrace = 200 * time.Millisecond

// tx is a producer's transaction.
type tx struct {
	id        int64
	begin     history.Event
	commit    history.Event // zero if none was sent
	acked     history.Time
	committed bool
}

// job is one enqueue, committed or not.
type job struct {
	history.Job
	history.Receipt
	tx      *tx
	index   int  // within tx
	follows *job // whose Then it is
	runs    []*run
	// canceled says that a Cancel returned nil and committed, and crashed that crashes killed it.
	canceled, crashed bool
}

// run is one call of a handler.
type run struct {
	start, end history.Event // end is zero if the process died first
	claim      history.Event
	completing history.Time
	step       int64
	job        *job // of several appended payloads, the newest
	// held is until when the run must have been the job's only one: its context was live, and its
	// process awake. It is zero if there was no such time.
	held history.Time
}

type claimKey struct {
	id    int64
	stamp history.Time
}

func keyOfClaim(e history.Event) claimKey { return claimKey{e.ID, e.Claim} }

// Checker gathers the events of a history, in any order, and then judges them.
type Checker struct {
	events map[history.Kind][]history.Event
	// bulkRuns counts the runs of bulk jobs, by transaction and index. There are too many to keep.
	bulkRuns map[int64]*[history.MaxBulk]uint16

	txs    map[int64]*tx
	byRef  map[int64]*job
	jobs   []*job // by ref
	runs   []*run // by start
	rows   map[int64]history.Event
	claims map[claimKey]history.Event
	// lostRuns have no claim in the database, and are in no other list.
	lostRuns []*run
}

// New returns a checker with an empty history.
func New() *Checker {
	return &Checker{events: map[history.Kind][]history.Event{}, bulkRuns: map[int64]*[history.MaxBulk]uint16{}}
}

// Add takes one event.
func (c *Checker) Add(e history.Event) {
	if e.Kind == history.Bulk {
		for _, ref := range e.Refs {
			id := ref / history.MaxBulk
			if c.bulkRuns[id] == nil {
				c.bulkRuns[id] = new([history.MaxBulk]uint16)
			}
			c.bulkRuns[id][ref%history.MaxBulk]++
		}
		if e.N == 0 {
			return
		}
	}
	c.events[e.Kind] = append(c.events[e.Kind], e)
}

func (c *Checker) indexBy(kind history.Kind, key func(history.Event) int64) map[int64]history.Event {
	index := map[int64]history.Event{}
	for _, e := range c.events[kind] {
		index[key(e)] = e
	}
	return index
}

func byTx(e history.Event) int64      { return e.Tx }
func byRun(e history.Event) int64     { return e.Run }
func byID(e history.Event) int64      { return e.ID }
func byProcess(e history.Event) int64 { return e.Process }

// calm returns when the faults were over.
func (c *Checker) calm() history.Time {
	if calm := c.events[history.Calm]; len(calm) > 0 {
		return calm[0].At
	}
	return 0
}

// link joins the events into transactions, jobs and runs.
func (c *Checker) link() {
	for _, events := range c.events {
		slices.SortStableFunc(events, func(a, b history.Event) int { return cmp.Compare(a.At, b.At) })
	}
	c.linkJobs()
	c.linkRuns()
	c.rows = c.indexBy(history.Row, byID)
	for _, row := range c.rows {
		if j := c.byRef[row.Ref]; j != nil && j.follows != nil {
			j.ID = row.ID
		}
	}
	crashed := c.indexBy(history.Crashed, byID)
	for _, j := range c.jobs {
		if j.follows != nil && len(j.runs) > 0 {
			j.ID = j.runs[0].start.ID
		}
		_, j.crashed = crashed[j.ID]
		j.crashed = j.crashed || slices.ContainsFunc(j.runs, func(r *run) bool { return crashed[r.start.ID].ID != 0 })
	}
}

func (c *Checker) linkJobs() {
	commits, acks, ledger := c.indexBy(history.Commit, byTx), c.indexBy(history.Ack, byTx), c.indexBy(history.Ledger, byTx)
	c.txs, c.byRef = map[int64]*tx{}, map[int64]*job{}
	for _, begin := range c.events[history.Begin] {
		t := &tx{id: begin.Tx, begin: begin, commit: commits[begin.Tx], acked: cmp.Or(acks[begin.Tx].At, never)}
		_, t.committed = ledger[t.id]
		c.txs[t.id] = t
		for i, plan := range begin.Jobs {
			j := &job{Job: plan, tx: t, index: i}
			if i < len(t.commit.Receipts) {
				j.Receipt = t.commit.Receipts[i]
			}
			c.byRef[j.Ref] = j
			if j.Then != nil {
				c.byRef[j.Then.Ref] = &job{Job: *j.Then, tx: t, follows: j}
			}
		}
	}
	for _, t := range c.txs {
		if j := c.byRef[t.commit.Ref]; j != nil && t.committed {
			j.canceled = true
		}
	}
	c.jobs = slices.SortedFunc(maps.Values(c.byRef), func(a, b *job) int { return cmp.Compare(a.Ref, b.Ref) })
}

func (c *Checker) linkRuns() {
	ends, completings, steps := c.indexBy(history.End, byRun), c.indexBy(history.Completing, byRun), c.indexBy(history.Stepped, byRun)
	stalls := groupBy(c.events[history.Stall], byProcess)
	c.runs, c.lostRuns, c.claims = nil, nil, map[claimKey]history.Event{}
	for _, claim := range c.events[history.Claim] {
		c.claims[keyOfClaim(claim)] = claim
	}
	for _, start := range c.events[history.Start] {
		r := &run{start: start, end: ends[start.Run], completing: completings[start.Run].At, step: steps[start.Run].N}
		r.held = r.end.Then
		for _, stall := range stalls[start.Process] {
			if stall.Then < r.held && start.At < stall.At.Add(stallGrace) {
				r.held = stall.Then
			}
		}
		var lasted bool
		if r.claim, lasted = c.claims[keyOfClaim(start)]; !lasted {
			c.lostRuns = append(c.lostRuns, r)
			continue
		}
		c.allowForLoss(r, steps[start.Run].At)
		if r.held <= start.At {
			r.held = 0
		}
		for _, ref := range start.Refs {
			if c.byRef[ref] == nil { // nobody enqueued it
				c.byRef[ref] = &job{Job: history.Job{Ref: ref}, tx: &tx{}}
				c.jobs = append(c.jobs, c.byRef[ref])
			}
			r.job = c.byRef[ref]
			r.job.runs = append(r.job.runs, r)
		}
		c.runs = append(c.runs, r)
	}
}

// groupBy leaves out the items whose key is zero.
func groupBy[T any, K comparable](items []T, key func(T) K) map[K][]T {
	var zero K
	groups := map[K][]T{}
	for _, item := range items {
		if k := key(item); k != zero {
			groups[k] = append(groups[k], item)
		}
	}
	return groups
}

// exists reports whether the enqueue committed and stored its payload.
func (j *job) exists() bool {
	if j.follows != nil {
		return j.follows.exists() && !j.follows.canceled && !j.follows.Doomed
	}
	return j.tx.committed && (!j.Existing || j.replaces())
}

// replaces reports whether the job's payload can overwrite another's, or be overwritten.
func (j *job) replaces() bool { return j.Mode == history.Debounce || j.Mode == history.Throttle }

// sharesRow reports whether the job's id and attempts may be another's too.
func (j *job) sharesRow() bool { return j.replaces() || j.Mode == history.Append }

// enqueuedBefore reports whether j is certainly the older of the two.
func (j *job) enqueuedBefore(other *job) bool {
	switch {
	case j.follows != nil: // nobody sees that commit
		return false
	case other.follows != nil:
		return j.tx.acked < other.follows.started()
	default:
		return j.tx.acked < other.tx.begin.At || j.tx == other.tx && j.index < other.index
	}
}

// started returns when the job first ran. Even a run that has lost its claim proves that there was one.
func (j *job) started() history.Time {
	if len(j.runs) == 0 {
		return never
	}
	return j.runs[0].start.At
}

// finishing returns when a run first did what could have finished the job.
func (j *job) finishing() history.Time {
	first := never
	for _, r := range j.runs {
		switch {
		case j.Doomed:
			if r.end.Outcome == history.Failed && r.start.N == history.DoomedAttempts {
				first = min(first, r.end.At)
			}
		case j.Complete:
			first = min(first, cmp.Or(r.completing, never))
		case r.end.Outcome == history.Succeeded:
			first = min(first, r.end.At)
		}
	}
	return first
}

// unfinishedAt reports whether the history proves that j had not finished at t.
func (j *job) unfinishedAt(t history.Time) bool {
	if j.crashed { // it was dead for a time
		return false
	}
	return !j.canceled && j.finishing() > t || slices.ContainsFunc(j.runs, func(r *run) bool { return r.held > t })
}
