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
		done               = make([]int64, 0, len(jobs))
		addresses          = make([]pgtype.TID, 0, len(jobs))
		doneLeases, owners []int64
		rest               []*engine.Job
		then               []engine.NewJob
	)
	for _, job := range jobs {
		o := &job.Outcome
		if o.Ending == engine.Succeeded && o.Keep == 0 && o.Report == nil && !o.Indirect {
			addresses = append(addresses, pgtype.TID{BlockNumber: uint32(job.Address >> 16), OffsetNumber: uint16(job.Address), Valid: true})
			if done = append(done, job.ID); len(doneLeases) == 0 || doneLeases[len(doneLeases)-1] != job.Lease {
				doneLeases = append(doneLeases, job.Lease)
			}
			continue
		}
		rest = append(rest, job)
		for _, next := range report(job).Then {
			owners, then = append(owners, job.ID), append(then, next)
		}
	}
	slices.Sort(doneLeases)
	tasks, payloads, options := jobColumns(then)
	err = w.call(ctx, `select pending, failed, stirred
		from pgwork.settle($1, $2, $3, $4, $5, $6, $7, $8, $9, $10::text[]::json[], $11, $12, $13, $14, $15)`, []any{
		done, addresses, slices.Compact(doneLeases),
		column(rest, func(j *engine.Job) int64 { return j.ID }),
		column(rest, func(j *engine.Job) int64 { return j.Lease }),
		column(rest, func(j *engine.Job) string { return endings[j.Outcome.Ending] }),
		column(rest, delay),
		column(rest, func(j *engine.Job) time.Duration { return j.Outcome.Keep }),
		column(rest, func(j *engine.Job) *string { return nullIfZero(report(j).Error) }),
		column(rest, func(j *engine.Job) *string { return nullIfZero(report(j).Result) }),
		owners, tasks, payloads, options, closing,
	}, &s.Pending, &s.Failed, &s.Stirred)
	return s, err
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
