package store

import (
	"context"
	"slices"
	"strconv"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork/internal/engine"
)

var endings = [...]string{
	engine.Returned: "returned", engine.Interrupted: "interrupted", engine.Succeeded: "succeeded",
	engine.Failed: "failed", engine.Dead: "dead", engine.Snoozed: "snoozed", engine.GroupSnoozed: "group_snoozed",
}

// Settle implements [engine.Store]. An outcome that the database won't take, because an application
// holds a key that it enqueues or for what it contains, is singled out so that the rest are stored.
func (w *Worker) Settle(ctx context.Context, jobs []*engine.Job, closing []int64) (engine.Settled, error) {
	settled, err := w.settle(ctx, jobs, closing)
	locked := HasCode(err, codeLockTimeout, codeDeadlock)
	switch {
	case !locked && !Refused(err):
		return settled, err
	case len(jobs) == 1 && locked:
		return engine.Settled{Pending: []int64{jobs[0].ID}}, nil
	case len(jobs) == 1:
		o := &jobs[0].Outcome
		text := "storing the outcome: " + strconv.QuoteToASCII(err.Error())
		o.Ending, o.Report = engine.Dead, &engine.Report{Error: text, Logged: "the database refused its outcome"}
		return w.settle(ctx, jobs, closing)
	}
	first, err := w.Settle(ctx, jobs[:len(jobs)/2], nil)
	if err != nil {
		return first, err
	}
	second, err := w.Settle(ctx, jobs[len(jobs)/2:], nil)
	if err != nil {
		return second, err
	}
	settled = engine.Settled{Pending: append(first.Pending, second.Pending...), Failed: append(first.Failed, second.Failed...), Stirred: true}
	for _, job := range jobs {
		if slices.Contains(settled.Pending, job.ID) {
			closing = slices.DeleteFunc(closing, func(lease int64) bool { return lease == job.Lease })
		}
	}
	_, err = w.settle(ctx, nil, closing)
	return settled, err
}

func (w *Worker) settle(ctx context.Context, jobs []*engine.Job, closing []int64) (s engine.Settled, err error) {
	var (
		done   = newDeletions(len(jobs))
		rest   []*engine.Job
		owners []int64
		then   []engine.NewJob
	)
	for _, job := range jobs {
		o := &job.Outcome
		if o.Ending == engine.Succeeded && o.Keep == 0 && o.Report == nil && !o.Indirect {
			done.add(job)
			continue
		}
		rest = append(rest, job)
		for _, next := range report(job).Then {
			owners, then = append(owners, int64(len(rest))), append(then, next)
		}
	}
	slices.Sort(done.leases)
	tasks, payloads, options := jobColumns(then)
	var failed []int
	tx := w.begin()
	if len(rest) > 0 { // a job's Then may be large, and outcomes that always time out would never be stored
		tx.queue(`set local statement_timeout = 0`)
	}
	tx.queue(`select pending, failed, stirred
		from pgwork.settle($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13::text[]::json[], $14, $15, $16, $17, $18)`,
		done.ids, done.addresses, slices.Compact(done.leases), done.lanes, done.keys, done.keyTasks,
		column(rest, func(j *engine.Job) int64 { return j.ID }),
		column(rest, func(j *engine.Job) int64 { return j.Lease }),
		column(rest, func(j *engine.Job) string { return endings[j.Outcome.Ending] }),
		column(rest, delay),
		column(rest, func(j *engine.Job) time.Duration { return j.Outcome.Keep }),
		column(rest, func(j *engine.Job) *string { return nullIfZero(report(j).Error) }),
		column(rest, func(j *engine.Job) *string { return nullIfZero(report(j).Result) }),
		owners, tasks, payloads, options, closing,
	).QueryRow(into(&s.Pending, &failed, &s.Stirred))
	err = tx.commit(ctx)
	s.Failed = column(failed, func(n int) *engine.Job { return rest[n-1] })
	return s, err
}

// deletions are the plain successes of a batch, and what they leave behind.
type deletions struct {
	ids, leases           []int64
	addresses             []pgtype.TID
	lanes, keys, keyTasks []string
}

func newDeletions(capacity int) *deletions {
	return &deletions{ids: make([]int64, 0, capacity), addresses: make([]pgtype.TID, 0, capacity)}
}

func (d *deletions) add(job *engine.Job) {
	d.ids = append(d.ids, job.ID)
	d.addresses = append(d.addresses, pgtype.TID{BlockNumber: uint32(job.Address >> 16), OffsetNumber: uint16(job.Address), Valid: true})
	if len(d.leases) == 0 || d.leases[len(d.leases)-1] != job.Lease {
		d.leases = append(d.leases, job.Lease)
	}
	if job.Details != nil && job.Details.Lane != "" {
		d.lanes = append(d.lanes, job.Details.Lane)
	}
	if job.Details != nil && job.Details.Key != "" {
		d.keys, d.keyTasks = append(d.keys, job.Details.Key), append(d.keyTasks, job.Task)
	}
}

// delay is null for a job that goes back to the place it had.
func delay(job *engine.Job) *time.Duration {
	if o := &job.Outcome; o.Delay > 0 || (o.Ending != engine.Returned && o.Ending != engine.Interrupted) {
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
