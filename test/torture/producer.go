package torture

import (
	"context"
	"encoding/json"
	"errors"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/test/torture/history"
)

const (
	// Each producer has this many sessions for mixed jobs, which pause for up to mixedPause between transactions.
	mixedSessions = 3
	mixedPause    = 200 * time.Millisecond
	// Producers pause while this many jobs are waiting, so that faults meet work in flight and not a backlog.
	maxBacklog, maxMixedBacklog = 50_000, 400
)

const serializationFailure = "40001"

var errRollBack = errors.New("this transaction rolls back by plan")

// A session runs a producer's transactions one after another. A producer has several.
type session struct {
	*child
	generator
	// earlier is the last family that is known to have committed, and ids has their ids by ref.
	earlier []history.Job
	ids     map[int64]int64
	// targets are the ids of the latest jobs that may be canceled.
	targets []int64
}

func (c *child) produce(ctx context.Context) error {
	var sessions errgroup.Group
	for i := range uint64(1 + mixedSessions) {
		s := &session{child: c, generator: generator{rand.New(rand.NewPCG(c.Seed, i)), c.log.Serial}}
		sessions.Go(func() error {
			if i == 0 {
				s.produceBulk(ctx)
			} else {
				s.produceMixed(ctx)
			}
			return nil
		})
	}
	return sessions.Wait()
}

// awaitBacklogBelow returns once fewer than limit of the jobs that match a condition are waiting.
func (s *session) awaitBacklogBelow(ctx context.Context, condition string, limit int) {
	for full := true; full; {
		bounded, cancel := context.WithTimeout(ctx, txTimeout)
		err := s.q.Pool().QueryRow(bounded, "select exists (select from pgwork.job where "+condition+" offset $1)", limit).Scan(&full)
		cancel()
		if err != nil || full && !engine.Sleep(ctx, 300*time.Millisecond) {
			return
		}
	}
}

func (s *session) produceBulk(ctx context.Context) {
	for next := time.Now(); engine.Sleep(ctx, time.Until(next)); {
		if s.oneIn(20) {
			s.awaitBacklogBelow(ctx, "state = 'ready' and task in ('bulk', 'bulk_batch')", maxBacklog)
		}
		size := 1 + s.rng.Int64N(min(history.MaxBulk, s.BulkRate/2+1))
		next = next.Add(time.Duration(size) * time.Second / time.Duration(s.BulkRate))
		task := pick(s.rng, bulkTask, bulkBatchTask, bulkBatchTask)
		s.transact(ctx, history.Event{N: size}, func(ctx context.Context, tx pgx.Tx, commit *history.Event) error {
			specs := make([]pgwork.Spec, size)
			for i := range specs {
				specs[i] = task.With(commit.Tx*history.MaxBulk + int64(i))
			}
			_, err := s.q.EnqueueMany(ctx, tx, specs)
			return err
		})
	}
}

func (s *session) produceMixed(ctx context.Context) {
	for engine.Sleep(ctx, s.upTo(mixedPause)) {
		if s.oneIn(4) {
			s.awaitBacklogBelow(ctx, "state <> 'ready' and state = 'blocked'", maxMixedBacklog)
		}
		if s.oneIn(2) {
			s.enqueue(ctx, s.keyed())
		} else {
			s.appendItem(ctx, s.appended())
		}
		family := s.family(s.earlier)
		if ids := s.enqueue(ctx, family); ids != nil {
			s.remember(family, ids)
		}
		s.cancel(ctx)
	}
}

func (s *session) remember(family []history.Job, ids map[int64]int64) {
	s.earlier, s.ids = family, ids
	for _, j := range family {
		if cancelable(j) {
			s.targets = append(s.targets, ids[j.Ref])
		}
	}
	s.targets = s.targets[max(len(s.targets)-10, 0):]
}

// enqueue stores jobs, those with parents last, and returns their ids if the commit was answered.
func (s *session) enqueue(ctx context.Context, jobs []history.Job) map[int64]int64 {
	ids := map[int64]int64{}
	for _, j := range s.earlier {
		ids[j.Ref] = s.ids[j.Ref]
	}
	split := slices.IndexFunc(jobs, hasParents)
	if split < 0 {
		split = len(jobs)
	}
	if !s.transact(ctx, history.Event{Jobs: jobs}, func(ctx context.Context, tx pgx.Tx, commit *history.Event) error {
		for _, part := range [][]history.Job{jobs[:split], jobs[split:]} {
			var specs []pgwork.Spec
			for _, j := range part {
				specs = append(specs, specOf(j, ids))
			}
			receipts, err := s.q.EnqueueMany(ctx, tx, specs)
			if err != nil {
				return err
			}
			for i, r := range receipts {
				ids[part[i].Ref], commit.Receipts = r.ID, append(commit.Receipts, history.Receipt(r))
			}
		}
		return nil
	}) {
		return nil
	}
	return ids
}

func (s *session) appendItem(ctx context.Context, item []history.Job) {
	s.transact(ctx, history.Event{Jobs: item}, func(ctx context.Context, tx pgx.Tx, commit *history.Event) error {
		payload, err := json.Marshal(item)
		if err != nil {
			return err
		}
		commit.Receipts = make([]history.Receipt, 1)
		return tx.QueryRow(ctx, "select pgwork.add_job($1, $2, job_key => $3, priority => -1)",
			item[0].Task, string(payload), item[0].Key).Scan(&commit.Receipts[0].ID)
	})
}

// cancel mostly picks a running job, if there is one, to race its handler.
func (s *session) cancel(ctx context.Context) {
	s.transact(ctx, history.Event{}, func(ctx context.Context, tx pgx.Tx, commit *history.Event) error {
		var id int64
		err := tx.QueryRow(ctx, `select id, (payload ->> 'ref')::bigint from pgwork.jobs
			where id = any ($1) and (state = 'running' or $2) order by random() limit 1`, s.targets, s.oneIn(4)).Scan(&id, &commit.Ref)
		if errors.Is(err, pgx.ErrNoRows) {
			return nil
		} else if err != nil {
			return err
		}
		return s.q.Cancel(ctx, tx, id)
	})
}

// An enqueuer does the work of a transaction, and notes the answers in its commit event.
type enqueuer func(ctx context.Context, tx pgx.Tx, commit *history.Event) error

// transact records a transaction around body, and reports whether its commit was answered.
func (s *session) transact(ctx context.Context, begin history.Event, body enqueuer) bool {
	begin.Kind, begin.Tx = history.Begin, s.log.Serial()
	level := pick(s.rng, pgx.ReadCommitted, pgx.ReadCommitted, pgx.ReadCommitted, pgx.RepeatableRead)
	err := s.attempt(ctx, level, begin, body)
	if err == nil {
		s.log.Add(history.Event{Kind: history.Ack, Tx: begin.Tx})
		return true
	}
	if sqlState(err) != serializationFailure || level != pgx.RepeatableRead {
		s.noteTrouble(err)
	}
	engine.Sleep(ctx, 50*time.Millisecond)
	return false
}

// attempt now and then lets its snapshot age, stays open for long, or rolls back.
func (s *session) attempt(ctx context.Context, level pgx.TxIsoLevel, begin history.Event, body enqueuer) error {
	ctx, cancel := context.WithTimeout(ctx, txTimeout)
	defer cancel()
	tx, err := s.q.Pool().BeginTx(ctx, pgx.TxOptions{IsoLevel: level})
	if err != nil {
		return err
	}
	defer tx.Rollback(ctx)
	if _, err := tx.Exec(ctx, "insert into public.ledger values ($1, $2, $3)", begin.Tx, begin.N, len(begin.Jobs)); err != nil {
		return err
	}
	if level == pgx.RepeatableRead && begin.N == 0 {
		time.Sleep(s.upTo(50 * time.Millisecond))
	}
	s.log.Add(begin)
	commit := history.Event{Kind: history.Commit, Tx: begin.Tx}
	if err := body(ctx, tx, &commit); err != nil {
		return err
	}
	if s.oneIn(40) {
		time.Sleep(s.upTo(500 * time.Millisecond))
	}
	if s.oneIn(15) {
		return errRollBack
	}
	s.log.Add(commit)
	return commitOrAbandon(ctx, tx)
}
