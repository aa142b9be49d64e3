package store

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork/internal/engine"
)

var outcomeNames = [...]string{
	engine.Returned: "returned", engine.Interrupted: "interrupted", engine.Succeeded: "succeeded", engine.Failed: "failed",
	engine.FailedPermanently: "failed_permanently", engine.Snoozed: "snoozed", engine.GroupSnoozed: "group_snoozed",
}

// Settle implements [engine.Store].
func (w *Worker) Settle(ctx context.Context, jobs []*engine.Job, closing []int64, await []engine.Key) (s engine.Settled, err error) {
	var (
		described []*engine.Job
		plain     = make([]*engine.Job, 0, len(jobs))
		owners    []int64
		then      []engine.NewJob
	)
	for _, job := range jobs {
		if o := &job.Outcome; o.Kind == engine.Succeeded && o.Report == nil && w.tasks[job.Task].Keep == 0 {
			plain = append(plain, job)
			continue
		}
		described = append(described, job)
		for _, next := range report(job).Then {
			owners, then = append(owners, int64(len(described))), append(then, next)
		}
	}
	all := append(described, plain...)
	tasks, payloads, options := jobColumns(then)

	taskNames, groupNames := namesOf(jobs)
	var pending, failed, dead []int
	tx := w.begin()
	if len(await) > 0 {
		tx.call("true", "await_keys", keyArgs(await))
	}
	tx.call("pending, failed, dead, woken, marked", "settle_jobs", []arg{
		{"ids", column(all, func(j *engine.Job) int64 { return j.ID })},
		{"leases", column(all, func(j *engine.Job) int64 { return j.Lease })},
		{"outcomes", column(described, func(j *engine.Job) string { return outcomeNames[j.Outcome.Kind] })},
		{"delays", column(described, delay)},
		{"keeps", column(described, func(j *engine.Job) time.Duration { return w.tasks[j.Task].Keep })},
		{"attempt_limits", column(described, func(j *engine.Job) int { return w.tasks[j.Task].MaxAttempts })},
		{"messages", column(described, func(j *engine.Job) *string { return nullIfZero(w.encoding.escape(report(j).Error)) })},
		{"results::text[]::json[]", column(described, func(j *engine.Job) *string { return nullIfZero(w.encoding.escape(report(j).Result)) })},
		{"addresses", column(plain, address)},
		{"then_owners", owners}, {"then_tasks", tasks}, {"then_payloads", column(payloads, w.encoding.escape)}, {"then_options", options},
		{"closing", closing}, {"task_names", taskNames}, {"group_names", groupNames},
	}).QueryRow(into(&pending, &failed, &dead, &s.Woken, &s.Marked))
	if err := tx.commit(ctx); err != nil {
		return engine.Settled{}, err
	}
	numbered := func(n int) *engine.Job { return all[n-1] }
	s.Pending, s.Failed, s.Dead = column(pending, numbered), column(failed, numbered), column(dead, numbered)
	return s, nil
}

// namesOf returns the jobs' tasks and groups, each once.
func namesOf(jobs []*engine.Job) (tasks, groups []string) {
	taskSet, groupSet := map[string]bool{}, map[string]bool{}
	for i, job := range jobs {
		if i == 0 || job.Stream != jobs[i-1].Stream {
			taskSet[job.Task], groupSet[job.Group] = true, true
		}
	}
	return slices.Collect(maps.Keys(taskSet)), slices.Collect(maps.Keys(groupSet))
}

// KeyHolders implements [engine.Store].
func (w *Worker) KeyHolders(ctx context.Context, keys []engine.Key) ([]int64, error) {
	return result[[]int64](ctx, w, "key_holders", keyArgs(keys))
}

func keyArgs(keys []engine.Key) []arg {
	return []arg{
		{"keys", column(keys, func(k engine.Key) string { return k.Name })},
		{"tasks", column(keys, func(k engine.Key) string { return k.Task })},
	}
}

func address(job *engine.Job) pgtype.TID {
	return pgtype.TID{BlockNumber: uint32(job.Address >> 16), OffsetNumber: uint16(job.Address), Valid: true}
}

// delay is null for a job that goes back to the place it had.
func delay(job *engine.Job) *time.Duration {
	if o := &job.Outcome; o.Delay > 0 || (o.Kind != engine.Returned && o.Kind != engine.Interrupted) {
		return &o.Delay
	}
	return nil
}

func report(job *engine.Job) engine.Report {
	if job.Outcome.Report == nil {
		return engine.Report{}
	}
	return *job.Outcome.Report
}
