package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"time"
)

// A metric is something that a trial measures.
type metric struct {
	name, unit    string
	lowerIsBetter bool
}

var (
	worked      = metric{"worked", "jobs/s", false}
	enqueued    = metric{"enqueued", "jobs/s", false}
	eachJob     = metric{"each", "ms", true}
	walBytes    = metric{"wal", "B/job", true}
	peakMemory  = metric{"memory", "MB", true}
	medianWait  = metric{"p50", "ms", true}
	tailWait    = metric{"p99", "ms", true}
	longestWait = metric{"longest", "ms", true}
	idleCalls   = metric{"statements", "statements/s", true}
	idleBuffers = metric{"buffers", "buffers/s", true}
	rateUsed    = metric{"used", "%", false}
	ratePeak    = metric{"peak", "%", true}
)

// drain times workers from the call that starts them until a graceful stop, sent as the last
// handler starts, has returned. The outcomes are stored by then, and the
// audit confirms it, so no query has to watch the run.
func (t *trial) drain(ctx context.Context) error {
	var walEmpty, walLoaded, walDrained float64
	if err := errors.Join(t.readWAL(ctx, &walEmpty), t.load(ctx), t.readWAL(ctx, &walLoaded)); err != nil {
		return err
	}
	start := time.Now()
	if _, err := tell(t.workers, "work"); err != nil {
		return err
	}
	if err := t.stopAfter(t.numbered, 0); err != nil {
		return err
	}
	took := time.Since(start)

	if err := t.readWAL(ctx, &walDrained); err != nil {
		return err
	}
	if megabytes, ok := t.workers[0].peakMegabytes(); ok {
		t.values[peakMemory] = megabytes
	}
	all, err := t.audit(ctx)
	if err != nil {
		return err
	}
	if all.Count == 0 {
		return errors.New("no job ran before the time cap")
	}
	ran, loaded := float64(all.Count), float64(t.numbered)
	t.values[worked] = ran / took.Seconds()
	t.values[eachJob] = milliseconds(took) / ran
	t.values[walBytes] = (walLoaded-walEmpty)/loaded + (walDrained-walLoaded)/ran
	if len(all.Waits) > 0 {
		t.rateFigures(all.Waits)
	}
	return nil
}

func (t *trial) readWAL(ctx context.Context, position *float64) error {
	return t.db.QueryRow(ctx, "select pg_current_wal_insert_lsn() - '0/0'").Scan(position)
}

func (t *trial) stopAfter(numbered, strays int) error {
	if err := t.await(t.workers, numbered, strays); err != nil {
		return err
	}
	_, err := tell(t.workers, "stop")
	return err
}

// rateFigures compares the times at which jobs started with the rate limit.
func (t *trial) rateFigures(starts []time.Duration) {
	allowed := t.allowedRate()
	// The limit counts claims, and a handler starts a little after its claim.
	window, peak := time.Second-claimSlack, 0
	for first, last := 0, 0; last < len(starts); last++ {
		for starts[last]-starts[first] >= window {
			first++
		}
		peak = max(peak, last-first+1)
	}
	t.values[ratePeak] = 100 * float64(peak) / float64(allowed)
	// Whole periods, so that neither a first burst nor an even pace is flattered.
	if periods := (len(starts) - 1) / allowed; periods > 0 {
		t.values[rateUsed] = 100 * float64(periods) / (starts[periods*allowed] - starts[0]).Seconds()
	}
}

// produce times the enqueueing of the scenario's stream, with no worker running.
func (t *trial) produce(ctx context.Context) (err error) {
	if t.values[enqueued], err = t.enqueue(t.stream, t.limit); err != nil {
		return err
	}
	return t.census(ctx, t.numbered, 0)
}

// produceByTrigger times one insert whose row trigger adds a job for each row, until the time cap.
func (t *trial) produceByTrigger(ctx context.Context) error {
	rows := t.scaled(t.stream.Count)
	err := t.exec(ctx, "create table source (n int)",
		fmt.Sprintf(`create function add_for_row() returns trigger language plpgsql as $$ begin
			if clock_timestamp() < now() + interval '%d ms' then
				perform %s('task0', json_build_object('n', new.n));
			end if;
			return null;
		end $$`, t.limit.Milliseconds(), librarySQL[t.system.library].addJob),
		"create trigger add_for_row after insert on source for each row execute function add_for_row()")
	if err != nil {
		return err
	}
	start := time.Now()
	if _, err := t.db.Exec(ctx, "insert into source select generate_series(1, $1::int)", rows); err != nil {
		return err
	}
	took := time.Since(start)
	added, _, err := t.count(ctx)
	t.values[enqueued], t.capped = float64(added)/took.Seconds(), added < rows
	if err == nil && added != rows && took < t.limit {
		err = fmt.Errorf("%d rows made %d jobs", rows, added)
	}
	return err
}

// startAndSettle leaves the workers running, past their start-up.
func (t *trial) startAndSettle(ctx context.Context) error {
	if err := t.load(ctx); err != nil {
		return err
	}
	_, err := tell(t.workers, "work")
	t.pause(time.Second)
	return err
}

// pickUp times each job of the stream from just before its enqueue to the start of its handler.
// A tenth as many go first, untimed, to warm caches and compilers.
func (t *trial) pickUp(ctx context.Context) error {
	if err := t.startAndSettle(ctx); err != nil {
		return err
	}
	backlog := t.numbered
	warmUp, timed := t.stream, t.stream
	warmUp.Count, timed.Stamp = timed.Count/10, true
	for _, b := range []batch{warmUp, timed} {
		// A producer that can't keep to the rate offers less load, and is marked as capped.
		onTime := seconds(1.1*float64(t.scaled(b.Count))/b.Rate) + 250*time.Millisecond
		if _, err := t.enqueue(b, onTime); err != nil {
			return err
		}
	}
	awaited := t.numbered
	if backlog > 0 { // it is there to be in the way, and won't be finished
		t.pause(time.Second)
		awaited = 0
	}
	if err := t.stopAfter(awaited, 0); err != nil {
		return err
	}
	all, err := t.audit(ctx)
	if err != nil {
		return err
	}
	for n := backlog; n < t.numbered; n++ {
		if !all.ran(n) {
			return fmt.Errorf("job %d of the stream had not started when the run ended", n-backlog)
		}
	}
	return t.waitFigures(all.Waits)
}

func (t *trial) waitFigures(sorted []time.Duration) error {
	if len(sorted) == 0 {
		return errors.New("no timed job ran")
	}
	for m, share := range map[metric]float64{medianWait: 0.5, tailWait: 0.99, longestWait: 1} {
		t.values[m] = milliseconds(sorted[int(math.Ceil(share*float64(len(sorted))))-1])
	}
	return nil
}

// idle measures what a worker with nothing to do asks of the server, and leaves it running.
func (t *trial) idle(ctx context.Context) error {
	if err := t.startAndSettle(ctx); err != nil {
		return err
	}
	if err := t.exec(ctx, "select pg_stat_statements_reset()"); err != nil {
		return err
	}
	start := time.Now()
	t.pause(4 * time.Second)
	var calls, buffers float64
	err := t.db.QueryRow(ctx, `
		select coalesce(sum(calls), 0), coalesce(sum(shared_blks_hit + shared_blks_read), 0)
		from pg_stat_statements where toplevel and query not like '%pg_stat_statements%'`).Scan(&calls, &buffers)
	window := time.Since(start).Seconds()
	t.values[idleCalls], t.values[idleBuffers] = calls/window, buffers/window
	return err
}

func milliseconds(d time.Duration) float64 { return d.Seconds() * 1000 }
