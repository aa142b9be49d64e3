package torture

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/test/torture/history"
)

const (
	// Each producer has this many sessions for mixed jobs, which pause for up to mixedPause between transactions.
	mixedSessions = 3
	mixedPause    = 200 * time.Millisecond
	canaryEvery   = 500 * time.Millisecond
	// maxCrowd is the most jobs of the crowd in a transaction.
	maxCrowd = 200
	// Producers pause while this many jobs are waiting, so that faults meet work in flight and not a backlog.
	maxCrowdBacklog, maxMixedBacklog = 2000, 400
)

const serializationFailure = "40001"

var (
	errRollBack    = errors.New("this transaction rolls back by plan")
	errParentsLost = errors.New("a failover lost the parents")
)

// A session runs a producer's transactions one after another. A producer has several.
type session struct {
	*child
	generator
	// earlier is the last family that is known to have committed, in earlierTx. ids has their ids by ref.
	earlier   []history.Job
	earlierTx int64
	ids       map[int64]int64
	// targets are the ids of the latest jobs that may be canceled, and targetRefs their refs.
	targets, targetRefs []int64
}

func (c *child) produce(ctx context.Context) {
	loops := append(slices.Repeat([]func(*session, context.Context){(*session).produceMixed}, mixedSessions),
		(*session).produceCrowd, (*session).produceCanaries, (*session).holdKeys)
	var sessions sync.WaitGroup
	for i, loop := range loops {
		s := &session{child: c, generator: generator{rand.New(rand.NewPCG(c.Seed, uint64(i))), c.log.Serial}}
		sessions.Go(func() { loop(s, ctx) })
	}
	sessions.Wait()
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

// produceCrowd follows each transaction of the crowd with a smaller one of bulk jobs, so that a slow
// machine gets the same mix as a fast one.
func (s *session) produceCrowd(ctx context.Context) {
	// A group whose first job met a crash keeps that job too until the drain.
	waiting := fmt.Sprintf("state = 'ready' and task = '%s' and priority > %d and group_name not like '%s%%'", taskCrowd, urgent, hourlyPrefix)
	for next := time.Now(); engine.Sleep(ctx, time.Until(next)); {
		if s.oneIn(3) {
			s.awaitBacklogBelow(ctx, waiting, maxCrowdBacklog)
		}
		jobs := s.crowd(1 + s.rng.IntN(maxCrowd))
		bulk := 1 + len(jobs)/4
		next = next.Add(time.Duration(len(jobs)+bulk) * time.Second / time.Duration(s.Rate))
		s.enqueue(ctx, jobs, 0)
		s.enqueueBulk(ctx, bulk)
	}
}

func (s *session) enqueueBulk(ctx context.Context, size int) {
	task := pick(s.rng, bulkTask, bulkBatchTask)
	s.transact(ctx, history.Event{N: int64(size)}, func(ctx context.Context, tx pgx.Tx, commit *history.Event) error {
		specs := make([]pgwork.Spec, size)
		for i := range specs {
			specs[i] = task.With(commit.Tx*history.MaxBulk + int64(i))
		}
		_, err := s.q.EnqueueMany(ctx, tx, specs)
		return err
	})
}

func (s *session) produceCanaries(ctx context.Context) {
	for engine.Sleep(ctx, canaryEvery) {
		s.enqueue(ctx, s.canaries(), 0)
	}
}

// holdKeys keeps a key locked, at times for longer than a lease, while outcomes want to enqueue under it.
func (s *session) holdKeys(ctx context.Context) {
	for engine.Sleep(ctx, s.upTo(lease/2)) {
		s.enqueue(ctx, s.holding(), s.upTo(2*lease))
	}
}

func (s *session) produceMixed(ctx context.Context) {
	for engine.Sleep(ctx, s.upTo(mixedPause)) {
		if s.oneIn(4) {
			s.awaitBacklogBelow(ctx, "state <> 'ready' and state = 'blocked' and task <> '"+taskCrowd+"'", maxMixedBacklog)
		}
		if s.oneIn(2) {
			s.enqueue(ctx, s.keyed(), 0)
		} else {
			s.appendItem(ctx, s.appended())
		}
		family := s.family(s.earlier)
		if tx, ids := s.enqueue(ctx, family, 0); ids != nil {
			s.remember(family, tx, ids)
		}
		s.cancel(ctx)
	}
}

func (s *session) remember(family []history.Job, tx int64, ids map[int64]int64) {
	s.earlier, s.earlierTx, s.ids = family, tx, ids
	for _, j := range family {
		if cancelable(j) {
			s.targets, s.targetRefs = append(s.targets, ids[j.Ref]), append(s.targetRefs, j.Ref)
		}
	}
	old := max(len(s.targets)-10, 0)
	s.targets, s.targetRefs = s.targets[old:], s.targetRefs[old:]
}

// enqueue stores jobs, those with parents last, and then keeps its transaction open for a time. It
// returns the transaction's number and, if the commit was answered, the jobs' ids.
func (s *session) enqueue(ctx context.Context, jobs []history.Job, open time.Duration) (number int64, ids map[int64]int64) {
	ids = map[int64]int64{}
	for _, j := range s.earlier {
		ids[j.Ref] = s.ids[j.Ref]
	}
	split := slices.IndexFunc(jobs, hasParents)
	if split < 0 {
		split = len(jobs)
	}
	if !s.transact(ctx, history.Event{Jobs: jobs}, func(ctx context.Context, tx pgx.Tx, commit *history.Event) error {
		number = commit.Tx
		if err := s.checkEarlier(ctx, tx); err != nil {
			return err
		}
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
		engine.Sleep(ctx, open)
		return nil
	}) {
		return number, nil
	}
	return number, ids
}

// checkEarlier forgets the earlier family if a failover lost it, since its ids may now be other jobs'.
// An application that keeps ids in its tables loses them in the same way.
func (s *session) checkEarlier(ctx context.Context, tx pgx.Tx) error {
	if s.earlier == nil {
		return nil
	}
	err := tx.QueryRow(ctx, "select from public.ledger where tx = $1", s.earlierTx).Scan()
	if errors.Is(err, pgx.ErrNoRows) {
		s.earlier = nil
		return errParentsLost
	}
	return err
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

// cancel mostly picks a running job, if there is one, to race its handler. It goes by refs too,
// since ids are issued again after a failover.
func (s *session) cancel(ctx context.Context) {
	s.transact(ctx, history.Event{}, func(ctx context.Context, tx pgx.Tx, commit *history.Event) error {
		var id int64
		err := tx.QueryRow(ctx, `select id, (payload ->> 'ref')::bigint from pgwork.jobs
			where id = any ($1) and (payload ->> 'ref')::bigint = any ($2) and (state = 'running' or $3)
			order by random() limit 1`, s.targets, s.targetRefs, s.oneIn(4)).Scan(&id, &commit.Ref)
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
	mixed := len(begin.Jobs)
	if mixed > 0 && (begin.Jobs[0].Task == taskCrowd || begin.Jobs[0].Task == history.Canary) {
		mixed = 0
	}
	if _, err := tx.Exec(ctx, "insert into public.ledger values ($1, $2, $3)", begin.Tx, int(begin.N)+len(begin.Jobs), mixed); err != nil {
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
