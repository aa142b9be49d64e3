package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgwork/pgwork"
)

// A step is part of a trial.
type step func(*trial, context.Context) error

const (
	blockedLanes = 10
	limitedJobs  = 4000
	claimSlack   = 50 * time.Millisecond
)

// openSnapshot keeps every row version alive until the trial ends.
func (t *trial) openSnapshot(ctx context.Context) error {
	tx, err := t.db.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.RepeatableRead})
	if err != nil {
		return err
	}
	t.cleanups = append(t.cleanups, func() { tx.Rollback(ctx) })
	_, err = tx.Exec(ctx, "select count(*) from pg_class")
	return err
}

// blockLanes has a worker start the first job of each lane and then die, so that the lanes stay
// blocked and nothing of it competes with the run.
func (t *trial) blockLanes(ctx context.Context) error {
	if _, err := t.enqueue(batch{Count: blockedLanes, Lanes: blockedLanes, Decoy: true, Other: true}, 0); err != nil {
		return err
	}
	s := t.setup
	s.Holder, s.Concurrency = true, blockedLanes
	holder, err := t.spawn(ctx, s, t.workURL, "holder")
	if err != nil {
		return err
	}
	defer holder.close()
	if _, err := call(holder, request{Op: "work"}); err != nil {
		return err
	}
	if err := t.await([]*child{holder}, 0, blockedLanes); err != nil || !t.capped {
		return err
	}
	return errors.New("the lanes' first jobs did not start")
}

// errOtherSchema leaves a revision out of a scenario, and doesn't fail the run.
var errOtherSchema = errors.New("this build can't set the scenario up on that revision's schema")

// withQueue makes a step out of calls that only pgwork has. They are made by this build, whichever
// revision made the schema. A function whose contract changes gets a new name or signature, so such
// a call either means the same there or is refused.
func withQueue(fn func(context.Context, *trial, *pgwork.Queue) error) step {
	return func(t *trial, ctx context.Context) error {
		queue, err := pgwork.New(t.db, nil)
		if err == nil {
			err = fn(ctx, t, queue)
		}
		if t.system.isRevision() && isSchemaMismatch(err) {
			return fmt.Errorf("%w: %w", errOtherSchema, err)
		}
		return err
	}
}

// isSchemaMismatch includes SQLSTATE class 42, which has the undefined functions, types and columns.
func isSchemaMismatch(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return errors.Is(err, pgwork.ErrSchema) || ok && strings.HasPrefix(pgErr.Code, "42")
}

func (t *trial) nextSpec() pgwork.Spec {
	t.numbered++
	return pgworkSpec(job{task: taskName(0), payload: payload{N: t.numbered - 1}})
}

func holdGroup(name string) step {
	return withQueue(func(ctx context.Context, t *trial, q *pgwork.Queue) error {
		return q.LimitGroup(ctx, t.db, name, pgwork.Limit{Rate: 1, Per: time.Hour})
	})
}

// holdGroups leaves so many groups with a job each that has to wait an hour, by running one before it.
func holdGroups(groups int) step {
	return withQueue(func(ctx context.Context, t *trial, q *pgwork.Queue) error {
		if err := holdGroup("held:*")(t, ctx); err != nil {
			return err
		}
		for range 2 {
			if _, err := t.enqueue(batch{Count: groups, Decoy: true, Group: "held:", Groups: t.scaled(groups)}, 0); err != nil {
				return err
			}
		}
		t.decoys -= t.scaled(groups)
		ctx, cancel := context.WithTimeout(ctx, time.Minute)
		defer cancel()
		return q.WorkUntilIdle(ctx, &pgwork.WorkOptions{Concurrency: 1000},
			pgwork.Task[payload]{Name: taskName(0)}.Handler(func(context.Context, *pgwork.Job[payload]) error { return nil }))
	})
}

func limitTenants(concurrency int) step {
	return withQueue(func(ctx context.Context, t *trial, q *pgwork.Queue) error {
		return q.LimitGroup(ctx, t.db, "tenant:*", pgwork.Limit{Concurrency: concurrency})
	})
}

// allowedRate, in jobs a second, makes the limited jobs last four periods at any scale.
func (t *trial) allowedRate() int { return t.scaled(limitedJobs) / 4 }

var limitRate = withQueue(func(ctx context.Context, t *trial, q *pgwork.Queue) error {
	return q.LimitTask(ctx, t.db, taskName(0), pgwork.Limit{Rate: t.allowedRate(), Per: time.Second})
})

func fanIn(parents int) step {
	return withQueue(func(ctx context.Context, t *trial, q *pgwork.Queue) error {
		specs := make([]pgwork.Spec, t.scaled(parents))
		for i := range specs {
			specs[i] = t.nextSpec()
		}
		var ids []int64
		for chunk := range slices.Chunk(specs, 10_000) {
			receipts, err := q.EnqueueMany(ctx, t.db, chunk)
			if err != nil {
				return err
			}
			for _, receipt := range receipts {
				ids = append(ids, receipt.ID)
			}
		}
		_, err := q.Enqueue(ctx, t.db, t.nextSpec().After(ids...))
		return err
	})
}

func chain(links int) step {
	return withQueue(func(ctx context.Context, t *trial, q *pgwork.Queue) error {
		last, err := q.Enqueue(ctx, t.db, t.nextSpec())
		for err == nil && t.numbered < t.scaled(links) {
			last, err = q.Enqueue(ctx, t.db, t.nextSpec().After(last.ID))
		}
		return err
	})
}

// setSchedules makes n schedules whose jobs have no number.
func setSchedules(name string, n int, cron string) step {
	return withQueue(func(ctx context.Context, t *trial, q *pgwork.Queue) error {
		spec := pgworkSpec(job{task: taskName(0), payload: payload{N: -1}})
		return pgx.BeginFunc(ctx, t.db, func(tx pgx.Tx) (err error) {
			for i := 0; err == nil && i < t.scaled(n); i++ {
				err = q.SetSchedule(ctx, tx, pgwork.Schedule{Name: fmt.Sprint(name, i), Cron: cron, Spec: spec})
			}
			return err
		})
	})
}

// inHalfAYear is a cron expression that no run lives to see.
var inHalfAYear = fmt.Sprintf("0 0 1 %d *", time.Now().AddDate(0, 6, 0).Month())

// idleThenTick measures an idle worker, and then how late the jobs of a few due schedules start.
func (t *trial) idleThenTick(ctx context.Context) error {
	const due = 5
	if err := t.idle(ctx); err != nil {
		return err
	}
	if err := setSchedules("due", due, "@every 1s")(t, ctx); err != nil {
		return err
	}
	if err := t.stopAfter(0, t.scaled(3*due)); err != nil {
		return err
	}
	reports, err := tell(t.workers, "report")
	if err != nil {
		return err
	}
	return t.waitFigures(slices.Sorted(slices.Values(reports[0].Waits)))
}
