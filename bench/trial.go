package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/bits"
	"path/filepath"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork/internal/pgtest"
)

// A sample is what one trial measured.
type sample struct {
	values map[metric]float64
	capped bool // stopped at the time cap, so the values cover only part of the work
}

// A trial is one run of one scenario by one system, in a database of its own.
type trial struct {
	*config
	scenario
	sample
	system   system
	db       *pgxpool.Pool
	workURL  string
	producer *child
	workers  []*child
	cleanups []func()

	numbered, decoys int // jobs enqueued so far
}

func runTrial(ctx context.Context, cfg *config, server *pgtest.Server, sc scenario, sys system) (_ sample, err error) {
	ctx, cancel := context.WithTimeout(ctx, cfg.limit+10*time.Minute)
	defer cancel()
	dbURL, drop, err := server.CreateDatabase(ctx)
	if err != nil {
		return sample{}, err
	}
	t := &trial{config: cfg, scenario: sc, system: sys, sample: sample{values: map[metric]float64{}}}
	defer func() {
		for _, cleanup := range slices.Backward(t.cleanups) {
			cleanup()
		}
		err = errors.Join(err, drop())
	}()
	if err := t.prepare(ctx, dbURL); err != nil {
		return sample{}, err
	}
	if err := sc.measure(t, ctx); err != nil {
		return sample{}, err
	}
	if cfg.statements {
		err = t.printStatements(ctx)
	}
	return t.sample, err
}

func (t *trial) prepare(ctx context.Context, dbURL string) (err error) {
	if t.db, err = pgxpool.New(ctx, dbURL); err != nil {
		return err
	}
	t.cleanups = append(t.cleanups, t.db.Close)
	statements := []string{"create extension pg_stat_statements", "checkpoint"}
	for _, setting := range t.settings {
		statements = append(statements, "alter database "+t.db.Config().ConnConfig.Database+" set "+setting)
	}
	if err := t.exec(ctx, statements...); err != nil {
		return err
	}
	t.db.Reset() // only new sessions have the settings

	t.workURL = dbURL
	if t.setup.Pooler {
		pooler, err := pgtest.StartPgBouncer(ctx, dbURL, "default_pool_size=30")
		if err != nil {
			return err
		}
		t.workURL, t.cleanups = pooler.URL, append(t.cleanups, func() { pooler.Close() })
	}
	if t.roundTrip > 0 {
		proxy, err := pgtest.StartProxy(dbURL)
		if err != nil {
			return err
		}
		proxy.Delay(t.roundTrip)
		t.workURL, t.cleanups = proxy.URL, append(t.cleanups, proxy.Close)
	}

	s := &t.setup
	s.Library, s.Tuned, s.Tasks, s.Pool = t.system.library, t.system.tuned, cmp.Or(s.Tasks, 1), cmp.Or(s.Pool, 32)
	if t.producer, err = t.spawn(ctx, *s, dbURL, "producer"); err != nil {
		return err
	}
	t.cleanups = append(t.cleanups, t.producer.close)
	_, err = call(t.producer, request{Op: "migrate"})
	return err
}

func (t *trial) spawn(ctx context.Context, s setup, dbURL, role string) (*child, error) {
	s.URL = dbURL
	if t.profiles != "" && t.system.name == ours && !s.Holder {
		s.Profile = filepath.Join(t.profiles, t.name+"."+role+".prof")
	}
	return startChild(ctx, t.system, s)
}

func (t *trial) exec(ctx context.Context, statements ...string) error {
	for _, sql := range statements {
		if _, err := t.db.Exec(ctx, sql); err != nil {
			return fmt.Errorf("%s: %w", sql, err)
		}
	}
	return nil
}

func (t *trial) scaled(n int) int { return max(int(float64(n)*t.scale), min(n, 10)) }

// pause waits for d, or less in a scaled-down run.
func (t *trial) pause(d time.Duration) {
	time.Sleep(seconds(d.Seconds() * min(max(t.scale, 0.1), 1)))
}

// enqueue adds b's jobs, for at most limit unless that is 0, and returns their rate.
func (t *trial) enqueue(b batch, limit time.Duration) (float64, error) {
	b.Count, b.First = t.scaled(b.Count), t.numbered
	chunk := min(10_000, 8<<20/(b.Bytes+1))
	answer, err := call(t.producer, request{Op: "enqueue", Batch: b, Chunk: chunk, Limit: limit})
	if b.Decoy {
		t.decoys += answer.Count
	} else {
		t.numbered += answer.Count
	}
	t.capped = t.capped || answer.Count < b.Count
	return float64(answer.Count) / answer.Took.Seconds(), err
}

// load fills the tables and gets the workers' processes ready, short of starting work.
func (t *trial) load(ctx context.Context) (err error) {
	if t.before != nil {
		if err := t.before(t, ctx); err != nil {
			return err
		}
	}
	for _, b := range t.backlog {
		if t.values[enqueued], err = t.enqueue(b, 0); err != nil {
			return err
		}
		if !b.Decoy {
			time.Sleep(b.Delay)
		}
	}
	if err := t.exec(ctx, "analyze"); err != nil {
		return err
	}
	for i := range cmp.Or(t.scaled(t.processes), 1) {
		worker, err := t.spawn(ctx, t.setup, t.workURL, fmt.Sprint("worker", i))
		if err != nil {
			return err
		}
		t.workers, t.cleanups = append(t.workers, worker), append(t.cleanups, worker.close)
	}
	return nil
}

// tell sends op to all workers at once.
func tell(workers []*child, op string) ([]reply, error) {
	answers := make([]reply, len(workers))
	var calls errgroup.Group
	for i, worker := range workers {
		calls.Go(func() (err error) {
			answers[i], err = call(worker, request{Op: op})
			return err
		})
	}
	return answers, calls.Wait()
}

// await returns when the workers have started the given number of numbered jobs and of others,
// or at the time cap. It asks them, not the database, and often only when the end is near.
func (t *trial) await(workers []*child, numbered, strays int) error {
	for start := time.Now(); ; {
		answers, err := tell(workers, "progress")
		if err != nil {
			return err
		}
		var sum reply
		for _, answer := range answers {
			sum.Count, sum.Strays = sum.Count+answer.Count, sum.Strays+answer.Strays
		}
		if sum.Count >= numbered && sum.Strays >= strays {
			return nil
		}
		elapsed := time.Since(start)
		if spared := t.whole && (t.system.tuned || t.system.isPgwork()); elapsed > t.limit && !spared {
			t.capped = true
			return nil
		}
		left := elapsed.Seconds() * float64(numbered-sum.Count) / float64(sum.Count+1)
		time.Sleep(seconds(min(max(left/4, 0.001), 0.05)))
	}
}

// audit checks, once the workers have stopped, that no job ran twice and that the database
// holds the outcome of exactly those that ran. It returns the workers' reports as one.
func (t *trial) audit(ctx context.Context) (all reply, err error) {
	reports, err := tell(t.workers, "report")
	if err != nil {
		return all, err
	}
	if all, err = merge(reports, t.numbered); err != nil {
		return all, err
	}
	if all.Strays > t.strays {
		return all, fmt.Errorf("%d jobs ran that should have been held back", all.Strays-t.strays)
	}
	wantDead := 0
	for n := 0; t.setup.FailEvery > 0 && n < t.numbered; n += t.setup.FailEvery {
		if all.ran(n) {
			wantDead++
		}
	}
	return all, t.census(ctx, t.numbered-all.Count+t.decoys-all.Strays, wantDead)
}

func (t *trial) census(ctx context.Context, wantUnfinished, wantDead int) error {
	unfinished, dead, err := t.count(ctx)
	if err == nil && (unfinished != wantUnfinished || dead != wantDead) {
		err = fmt.Errorf("the database holds %d unfinished and %d dead jobs, want %d and %d", unfinished, dead, wantUnfinished, wantDead)
	}
	return err
}

func (t *trial) count(ctx context.Context) (unfinished, dead int, err error) {
	err = t.db.QueryRow(ctx, librarySQL[t.system.library].census).Scan(&unfinished, &dead)
	return unfinished, dead, err
}

// merge adds up reports on jobs numbered below total, and sorts their waits.
func merge(reports []reply, total int) (reply, error) {
	all := reply{Seen: make([]byte, (total+7)/8)}
	for _, report := range reports {
		all.Count += report.Count
		all.Strays += report.Strays
		all.Waits = append(all.Waits, report.Waits...)
		for i := range min(len(all.Seen), len(report.Seen)) {
			all.Seen[i] |= report.Seen[i]
		}
	}
	slices.Sort(all.Waits)
	distinct := 0
	for _, b := range all.Seen {
		distinct += bits.OnesCount8(b)
	}
	if distinct != all.Count {
		return all, fmt.Errorf("%d runs covered only %d jobs", all.Count, distinct)
	}
	return all, nil
}

func (t *trial) printStatements(ctx context.Context) error {
	rows, _ := t.db.Query(ctx, `
		select format('%8s ms %8s calls %10s buffers  %s', round(total_exec_time), calls,
			shared_blks_hit + shared_blks_read, left(regexp_replace(query, '\s+', ' ', 'g'), 120))
		from pg_stat_statements join pg_database d on d.oid = dbid
		where datname = current_database() order by total_exec_time desc limit 12`)
	var line string
	_, err := pgx.ForEachRow(rows, []any{&line}, func() error {
		t.progress.Print(line)
		return nil
	})
	return err
}
