package test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// The model test plays a generated script against real workers, and checks what the handlers saw
// and what the database is left with. A seed fixes the script, though not the workers' timing:
//
//	go test -run TestModel -model.seeds 500
//	go test -run 'TestModel/^17$' -model.seeds 18 -count 20
var modelSeeds = flag.Int("model.seeds", 4, "how many scripts TestModel plays")

const (
	modelAttempts = 3
	modelRate     = 3
	modelRatePer  = 30 * time.Millisecond
)

// modelConcurrency is how many runs of each limited task and group may overlap.
var modelConcurrency = map[string]int{"task b": 2, "group narrow:1": 1, "group narrow:2": 1}

// A modelPlan is a job to enqueue, and how its runs behave.
type modelPlan struct {
	Task, Mode, Key, Lane, Group string
	Priority                     int
	Delayed                      bool
	// Parents count back from the newest job.
	Parents              []int
	AnyEnding            bool
	Setbacks             []string
	Step, Then, Complete bool
}

type modelOp struct {
	Kind   string
	Plans  []modelPlan
	Target int
}

func oneOf[V any](t *rapid.T, values ...V) V {
	// rapid favours small numbers, so the first value is the most common.
	return rapid.SampledFrom(values).Draw(t, "choice")
}

var modelPlans = rapid.Custom(func(t *rapid.T) modelPlan {
	p := modelPlan{
		Task: oneOf(t, "a", "b", "batch"), Mode: oneOf(t, "", "Debounce", "", "Throttle", "Unique"), Key: oneOf(t, "k1", "k2"),
		Lane: oneOf(t, "", "l1", "l2"), Group: oneOf(t, "", "narrow:1", "slow", "free", "narrow:2"),
		Priority: oneOf(t, 0, 1, -1), Delayed: oneOf(t, false, false, false, true), AnyEnding: oneOf(t, true, false),
		Step: oneOf(t, false, true), Then: oneOf(t, false, true), Complete: oneOf(t, false, true),
		Setbacks: rapid.SliceOfN(rapid.SampledFrom([]string{"fail", "snooze", "roll back", "snooze group", "die"}), 0, 3).Draw(t, "setbacks"),
	}
	if oneOf(t, false, false, true) {
		p.Parents = rapid.SliceOfN(rapid.IntRange(0, 10), 1, 3).Draw(t, "parents")
	}
	return p
})

var modelScripts = rapid.SliceOfN(rapid.Custom(func(t *rapid.T) modelOp {
	return modelOp{
		Kind: oneOf(t, "enqueue", "pause", "enqueue", "commit", "enqueue", "cancel", "begin", "pause", "commit",
			"roll back", "cancel key", "begin repeatable read", "enqueue", "crash"),
		Plans:  rapid.SliceOfN(modelPlans, 1, 4).Draw(t, "plans"),
		Target: rapid.IntRange(0, 10).Draw(t, "target"),
	}
}), 80, 100)

// A modelJob is one enqueue of a plan. Its payload is its index in model.jobs.
type modelJob struct {
	modelPlan
	id      int64
	parents []int64
	// stored says that it was neither ignored for its key nor rolled back.
	stored bool

	runs, failures, successes int
	died, stepStored          bool
	followers                 map[int64]bool
}

func (j *modelJob) replaces() bool { return j.Mode == "Debounce" || j.Mode == "Throttle" }

// inLine reports whether only the order of enqueueing decides the job's place in a lane.
func (j *modelJob) inLine() bool {
	return j.Lane != "" && !j.Delayed && len(j.parents) == 0 && j.Key == ""
}

type modelWorker struct {
	*testWorker
	proxy   *pgtest.Proxy
	crashed bool
}

type modelRun struct {
	*pgwork.Job[int]
	ctx    context.Context
	worker *modelWorker
}

func (r *modelRun) live() bool {
	return !r.worker.crashed && !errors.Is(context.Cause(r.ctx), pgwork.ErrClaimLost)
}

// holds names what a run takes a share of.
func (r *modelRun) holds() map[string]int {
	held := map[string]int{"task " + r.Task: modelConcurrency["task "+r.Task], "group " + r.Group: modelConcurrency["group "+r.Group]}
	if r.Lane != "" {
		held["lane "+r.Lane] = 1
	}
	if r.Key != "" {
		held["key "+r.Task+" "+r.Key] = 1
	}
	return held
}

type model struct {
	*fixture
	workers []*modelWorker
	// tx is the producer's open transaction, and txStart the first of its jobs.
	tx         pgx.Tx
	txStart    int
	txSnapshot bool
	// mayBeCanceled holds the ids that a cancellation was aimed at.
	mayBeCanceled map[int64]bool

	mu       sync.Mutex // guards the rest, the jobs and the workers' crashed
	jobs     []*modelJob
	running  map[*modelRun]bool
	laneHead map[string]int
	// successes are the payloads that each worker ran to the end with a live claim.
	successes map[*modelWorker][]int
}

func TestModel(t *testing.T) {
	t.Parallel()
	for seed := range *modelSeeds {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			m := newModel(t)
			for _, op := range modelScripts.Example(seed) {
				m.play(op)
			}
			m.play(modelOp{Kind: "commit"})
			m.finish()
			m.checkEndings()
			t.Logf("%d jobs, %d crashes", len(m.jobs), len(m.workers)-2)
		})
	}
}

func newModel(t *testing.T) *model {
	m := &model{
		fixture: newFixture(t), mayBeCanceled: map[int64]bool{},
		running: map[*modelRun]bool{}, laneHead: map[string]int{}, successes: map[*modelWorker][]int{},
	}
	m.exec(`create table ledger (payload int)`)
	m.recordClaims()
	m.limitTask("b", pgwork.Limit{Concurrency: 2})
	m.limitGroup("narrow:*", pgwork.Limit{Concurrency: 1})
	m.limitGroup("slow", pgwork.Limit{Rate: modelRate, Per: modelRatePer})
	m.startWorker()
	m.startWorker()
	return m
}

func (m *model) startWorker() {
	far, proxy := m.proxied()
	w := &modelWorker{proxy: proxy}
	task := func(name string, keep time.Duration) pgwork.Task[int] {
		return pgwork.Task[int]{Name: name, Keep: keep, MaxAttempts: modelAttempts, Backoff: func(n int) time.Duration {
			return time.Duration(n-1) * 5 * time.Millisecond
		}}
	}
	one := func(ctx context.Context, job *pgwork.Job[int]) error {
		return m.run(ctx, w, []*pgwork.Job[int]{job})[job.ID]
	}
	w.testWorker = far.start(pgwork.WorkOptions{Concurrency: 4, Lease: 2 * time.Second},
		task("a", 0).Handler(one), task("b", time.Hour).Handler(one),
		task("batch", 0).BatchHandler(3, func(ctx context.Context, jobs []*pgwork.Job[int]) error { return m.run(ctx, w, jobs) }))
	m.workers = append(m.workers, w)
}

func (m *model) db() pgwork.DB {
	if m.tx != nil {
		return m.tx
	}
	return m.pool
}

// recent returns a stored job, counting back from the newest.
func (m *model) recent(back int) *modelJob {
	for _, job := range slices.Backward(m.jobs) {
		if job.stored {
			if back--; back < 0 {
				return job
			}
		}
	}
	return nil
}

func (m *model) play(op modelOp) {
	target := m.recent(op.Target)
	// Canceling a job that has changed since the snapshot is a serialization failure.
	canCancel := target != nil && (m.tx == nil || !m.txSnapshot)
	switch {
	case op.Kind == "enqueue":
		m.enqueue(op.Plans)
	case op.Kind == "pause":
		time.Sleep(time.Duration(op.Target+1) * 5 * time.Millisecond)
	case op.Kind == "cancel" && canCancel:
		m.mayBeCanceled[target.id] = true
		m.requireOneOf(m.Cancel(m.ctx, m.db(), target.id), pgwork.ErrNotFound, pgwork.ErrConflict)
	case op.Kind == "cancel key" && canCancel && target.Key != "":
		for _, job := range m.jobs {
			if job.Task == target.Task && job.Key == target.Key {
				m.mayBeCanceled[job.id] = true
			}
		}
		m.requireOneOf(m.CancelKey(m.ctx, m.db(), target.Task, target.Key), pgwork.ErrNotFound)
	case (op.Kind == "begin" || op.Kind == "begin repeatable read") && m.tx == nil:
		m.tx, m.txStart, m.txSnapshot = m.begin(), len(m.jobs), op.Kind != "begin"
		if m.txSnapshot {
			_, err := m.tx.Exec(m.ctx, `set transaction isolation level repeatable read; select 1`)
			require.NoError(m.t, err)
		}
	case (op.Kind == "commit" || op.Kind == "roll back") && m.tx != nil:
		end := m.tx.Commit
		if op.Kind == "roll back" {
			end = m.tx.Rollback
			for _, job := range m.jobs[m.txStart:] {
				job.stored = false
			}
		}
		require.NoError(m.t, errors.Join(end(m.ctx), m.tx.Conn().Close(m.ctx)))
		m.tx = nil
	case op.Kind == "crash" && len(m.workers) < 4:
		victim := m.workers[len(m.workers)-2]
		m.mu.Lock()
		victim.proxy.Cut()
		victim.crashed = true
		m.mu.Unlock()
		victim.cancel()
		victim.awaited = true
		m.startWorker()
	}
}

func (m *model) requireOneOf(err error, allowed ...error) {
	if !slices.ContainsFunc(allowed, func(target error) bool { return errors.Is(err, target) }) {
		require.NoError(m.t, err)
	}
}

func (p modelPlan) spec(payload int) pgwork.Spec {
	s := pgwork.Task[int]{Name: p.Task}.With(payload).Priority(p.Priority)
	if p.Lane != "" {
		s = s.Lane(p.Lane)
	}
	if p.Group != "" {
		s = s.Group(p.Group)
	}
	if p.Delayed {
		s = s.Delay(20 * time.Millisecond)
	}
	return s
}

func (m *model) enqueue(plans []modelPlan) {
	var specs []pgwork.Spec
	var jobs []*modelJob
	for i, plan := range plans {
		job, spec := &modelJob{modelPlan: plan, followers: map[int64]bool{}}, plan.spec(len(m.jobs)+i)
		if job.Mode == "" {
			job.Key = ""
		} else {
			spec = keyModes[job.Mode](spec, job.Key)
		}
		for _, back := range plan.Parents {
			if p := m.recent(back); p != nil {
				job.parents = append(job.parents, p.id)
			}
		}
		if job.AnyEnding {
			spec = spec.AfterFinished(job.parents...)
		} else {
			spec = spec.After(job.parents...)
		}
		specs, jobs = append(specs, spec), append(jobs, job)
	}
	m.mu.Lock()
	m.jobs = append(m.jobs, jobs...)
	m.mu.Unlock()
	receipts, err := m.EnqueueMany(m.ctx, m.db(), specs)
	require.NoError(m.t, err)
	for i, job := range jobs {
		job.id, job.stored = receipts[i].ID, job.replaces() || !receipts[i].Existing
		assert.False(m.t, receipts[i].Existing && job.Key == "", "job %d has no key to match", job.id)
	}
}

// run is the handler of every task. A job from Then has the complement of its owner's payload.
func (m *model) run(ctx context.Context, w *modelWorker, jobs []*pgwork.Job[int]) pgwork.BatchError {
	for _, job := range jobs {
		r := &modelRun{job, ctx, w}
		m.enter(r)
		defer m.leave(r)
	}
	time.Sleep(3 * time.Millisecond)
	outcomes := pgwork.BatchError{}
	for _, job := range jobs {
		if job.Payload >= 0 {
			outcomes[job.ID] = m.behave(&modelRun{job, ctx, w})
		}
	}
	return outcomes
}

// enter checks what may not overlap, and the order of lanes.
func (m *model) enter(r *modelRun) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if r.Payload < 0 {
		m.jobs[^r.Payload].followers[r.ID] = true
	}
	if !r.live() {
		return
	}
	m.running[r] = true
	for name, most := range r.holds() {
		var ids []int64
		for other := range m.running {
			if _, shares := other.holds()[name]; shares && other.live() {
				ids = append(ids, other.ID)
			}
		}
		assert.True(m.t, most == 0 || len(ids) <= most, "%s runs %v at once", name, ids)
	}
	if r.Payload >= 0 && m.jobs[r.Payload].inLine() {
		assert.GreaterOrEqual(m.t, r.Payload, m.laneHead[r.Lane], "job %d was overtaken in its lane", r.ID)
		m.laneHead[r.Lane] = r.Payload
	}
}

func (m *model) leave(r *modelRun) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.running, r)
}

func (m *model) locked(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
}

// behave does what the job's plan says for this run.
func (m *model) behave(r *modelRun) error {
	var job *modelJob
	var setback string
	var stepStored bool
	m.locked(func() {
		job = m.jobs[r.Payload]
		if job.runs < len(job.Setbacks) {
			setback = job.Setbacks[job.runs]
		}
		job.runs++
		stepStored = job.stepStored && r.live()
	})
	for _, parent := range job.parents {
		// A job may name the very job that it then replaces.
		assert.True(m.t, parent == r.ID || m.isDone(parent, job.AnyEnding), "job %d runs before its parent %d is done", r.ID, parent)
	}
	if job.Step {
		result, err := pgwork.Step(r.ctx, r.Job, "step", func(context.Context) (int, error) {
			assert.False(m.t, stepStored, "job %d repeats a stored step", r.ID)
			return r.Payload, nil
		})
		if err != nil {
			return pgwork.Snooze(0)
		}
		assert.Equal(m.t, r.Payload, result, "job %d got the step of a payload that it replaced", r.ID)
		m.locked(func() { job.stepStored = true })
	}
	if job.Then {
		r.Then(job.spec(^r.Payload).Delay(time.Millisecond))
	}

	switch setback {
	case "snooze":
		return pgwork.Snooze(5 * time.Millisecond)
	case "snooze group":
		return pgwork.SnoozeGroup(5 * time.Millisecond)
	case "die":
		m.locked(func() { job.died = true })
		return pgwork.Permanent(errAttempt)
	case "fail":
		m.locked(func() { job.failures++ })
		return errAttempt
	case "roll back":
		m.locked(func() { job.failures++ })
		if err := m.complete(r, errAttempt); !errors.Is(err, errAttempt) {
			return err
		}
		return nil
	}
	if job.Complete {
		if err := m.complete(r, nil); err != nil {
			return err
		}
	}
	m.locked(func() {
		if job.successes++; r.live() {
			m.successes[r.worker] = append(m.successes[r.worker], r.Payload)
		}
	})
	return nil
}

// complete writes to the ledger in the job's own transaction, which rolls back if ending isn't nil.
func (m *model) complete(r *modelRun, ending error) error {
	return pgx.BeginFunc(m.ctx, m.pool, func(tx pgx.Tx) error {
		_, err := tx.Exec(m.ctx, `insert into ledger values ($1)`, r.Payload)
		if err = errors.Join(err, r.Complete(m.ctx, tx)); err != nil {
			return pgwork.Snooze(0)
		}
		return ending
	})
}

// info takes a job that is gone for succeeded, since the script deletes none.
func (m *model) info(id int64) *pgwork.JobInfo {
	job, err := m.Get(context.WithoutCancel(m.ctx), id)
	if errors.Is(err, pgwork.ErrNotFound) || !assert.NoError(m.t, err) {
		return &pgwork.JobInfo{State: pgwork.StateSucceeded}
	}
	return job
}

// isDone reports whether a parent lets its children run, itself or through the successor that took over.
func (m *model) isDone(parent int64, anyEnding bool) bool {
	job := m.info(parent)
	if job.State == pgwork.StateSucceeded || anyEnding && (job.State == pgwork.StateDead || job.State == pgwork.StateCanceled) {
		return true
	}
	var successor int64
	_, err := fmt.Sscanf(job.LastError, "replaced by job %d", &successor)
	return err == nil && m.isDone(successor, anyEnding)
}

const failedEdges = `from pgwork.edge e, pgwork.job p, pgwork.job c
	where p.id = e.parent and c.id = e.child and e.kind = 'after' and p.state in ('dead', 'canceled')`

// finish cancels the jobs that rightly wait for a failed parent, and lets all others run out. Then
// the crashed workers come back with their stale outcomes, which must change nothing.
func (m *model) finish() {
	const unfinished = `select coalesce(json_agg(j order by id)::text, '') from pgwork.jobs j where finished_at is null`
	for left := queryOne[string](m.fixture, unfinished); left != ""; {
		before := left
		require.True(m.t, becomes(func() bool {
			m.cancelOrphans()
			left = queryOne[string](m.fixture, unfinished)
			return left != before
		}), "stranded: %s", queryOne[string](m.fixture, leftoversQuery))
	}
	const snapshot = `select coalesce(json_agg(j order by id)::text, '') from pgwork.jobs j`
	before := queryOne[string](m.fixture, snapshot)
	for _, w := range m.workers {
		if w.crashed {
			w.proxy.Restore()
			_ = w.wait() // it may have given up on its outcomes
		}
	}
	require.Equal(m.t, before, queryOne[string](m.fixture, snapshot))
	// A failed parent keeps the edges of canceled children, in case both are retried.
	m.exec(`delete from pgwork.edge where (parent, child) in (select p.id, c.id ` + failedEdges + ` and c.state = 'canceled')`)
	m.awaitNoLeftovers()
	for _, w := range m.workers[len(m.workers)-2:] {
		w.stop()
	}
}

func (m *model) cancelOrphans() {
	for _, id := range queryOne[[]int64](m.fixture, `select array_agg(distinct c.id) `+failedEdges+` and c.finished_at is null`) {
		m.mayBeCanceled[id] = true
		require.NoError(m.t, m.Cancel(m.ctx, m.pool, id))
	}
}

// checkEndings compares how each job ended with what its runs did.
func (m *model) checkEndings() {
	m.requireRate("slow", modelRate, modelRatePer)
	ledger, sound := map[int]int{}, map[int]int{}
	for _, payload := range queryOne[[]int](m.fixture, `select array_agg(payload) from ledger`) {
		ledger[payload]++
	}
	for _, w := range m.workers[len(m.workers)-2:] {
		for _, payload := range m.successes[w] {
			sound[payload]++
		}
	}
	for payload, job := range m.jobs {
		about := fmt.Sprintf("payload %d: %+v", payload, *job)
		later := func(matches func(*modelJob) bool) bool {
			return slices.ContainsFunc(m.jobs[payload+1:], func(j *modelJob) bool { return j.stored && matches(j) })
		}
		state := pgwork.State("replaced")
		if !job.stored {
			assert.Zero(m.t, job.runs, about)
		} else if !later(func(j *modelJob) bool { return j.id == job.id }) {
			state = m.info(job.id).State
		}
		switch state {
		case pgwork.StateSucceeded:
			assert.Positive(m.t, job.successes, about)
		case pgwork.StateDead:
			assert.True(m.t, job.died || job.failures >= modelAttempts, about)
		case pgwork.StateCanceled:
			superseded := job.Key != "" && later(func(j *modelJob) bool { return j.Task == job.Task && j.Key == job.Key })
			assert.True(m.t, m.mayBeCanceled[job.id] || superseded, about)
		}
		succeeded := state == pgwork.StateSucceeded
		assert.LessOrEqual(m.t, sound[payload], 1, about)
		assert.Equal(m.t, countOf(succeeded && job.Complete), ledger[payload], about)
		assert.Len(m.t, job.followers, countOf(succeeded && job.Then), about)
	}
}

func countOf(happened bool) int {
	if happened {
		return 1
	}
	return 0
}
