package torture

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/test/torture/history"
)

// drainLimit is how long the drain may go without progress. It outlasts a worker's ten-second timeouts.
const drainLimit = 25 * time.Second

// leftoversSQL counts the rows that must be gone once a queue has drained.
const leftoversSQL = `select json_build_object(
	'unfinished or expired jobs', (select count(*) from pgwork.job where state not in ('dead', 'canceled')),
	'places in lanes', (select count(*) from pgwork.job where lane_place is not null),
	'leases', (select count(*) from pgwork.lease),
	'keys', (select count(*) from pgwork.job_key),
	'jobs noted as wanted', (select count(*) from pgwork.job_wanted),
	'edges', (select count(*) from pgwork.edge),
	'markers', (select count(*) from pgwork.marker),
	'charges', (select count(*) from pgwork.charge where name not like '` + hourlyPrefix + `%'),
	'turns', (select count(*) from pgwork.turn),
	'counts of running jobs', (select count(*) from pgwork.usage),
	'changes of limits', (select count(*) from pgwork.limit_change),
	'holds', (select count(*) from pgwork.hold),
	'schedules', (select count(*) from pgwork.schedule),
	'steps of no job', (select count(*) from pgwork.step s where not exists (select from pgwork.job j where j.id = s.job_id)),
	'sessions of producers', (select count(*) from pg_stat_activity where application_name like 'producer%'))`

// drain stops the producers and lets the workers finish. They are the processes that went through
// the faults: fresh ones would hide a worker that is stuck.
func (c *coordinator) drain(ctx context.Context) error {
	for _, n := range c.nodes[:producers] {
		c.stop(n, syscall.SIGTERM)
	}
	// The canaries go first, since the jobs that are about to be let go are as urgent as they are.
	if err := c.await(ctx, "select not exists (select from pgwork.job where task = $1)", history.Canary); err != nil {
		return err
	}
	c.log.Add(history.Event{Kind: history.Calm})
	calm := time.Now()
	if err := c.setLimits(ctx, map[string]history.Rule{hourlyRule: {}}); err != nil {
		return err
	}
	var left map[string]int64
	lowest := map[string]int64{}
	for fellAt, empty := calm, false; !empty && time.Since(fellAt) < drainLimit; engine.Sleep(ctx, 250*time.Millisecond) {
		if err := c.retry(ctx, func() error {
			return errors.Join(c.removeSchedules(ctx, calm), c.retryCrashed(ctx), c.pool.QueryRow(ctx, leftoversSQL).Scan(&left))
		}); err != nil {
			return err
		}
		empty = true
		for name, n := range left {
			empty = empty && n == 0
			if low, seen := lowest[name]; !seen || n < low {
				lowest[name], fellAt = n, time.Now()
			}
		}
	}
	for name, n := range left {
		c.log.Add(history.Event{Kind: history.Leftover, Name: name, N: n})
	}
	fmt.Fprintf(c.Progress, "drained for %s\n", time.Since(calm).Round(time.Second))
	for _, n := range c.nodes[producers:] {
		c.stop(n, syscall.SIGTERM)
	}
	return ctx.Err()
}

// removeSchedules removes those that have caught up with a time.
func (c *coordinator) removeSchedules(ctx context.Context, reached time.Time) error {
	rows, _ := c.pool.Query(ctx, "select name from pgwork.schedule where next_at > $1", reached)
	names, err := pgx.CollectRows(rows, pgx.RowTo[string])
	for _, name := range names {
		err = errors.Join(err, c.q.RemoveSchedule(ctx, c.pool, name))
	}
	return err
}

// retryCrashed does what an operator would for jobs that met seven crashes in a row.
func (c *coordinator) retryCrashed(ctx context.Context) error {
	rows, _ := c.pool.Query(ctx, "select id from pgwork.job where state <> 'ready' and state = 'dead' and crashes >= 7")
	ids, err := pgx.CollectRows(rows, pgx.RowTo[int64])
	if err != nil || len(ids) == 0 {
		return err
	}
	for _, id := range ids {
		c.log.Add(history.Event{Kind: history.Crashed, ID: id})
	}
	_, err = admin.New(c.q).Retry(ctx, admin.Filter{IDs: ids, States: []pgwork.State{pgwork.StateDead}})
	return err
}

// recordDatabase copies into the history what only the database knows, and keeps the queue's rows
// for whoever has to explain a violation.
func (c *coordinator) recordDatabase(ctx context.Context) error {
	rows, _ := c.pool.Query(ctx, `
		select json_build_object('kind', $1::text, 'tx', tx) from public.ledger
		union all select json_build_object('kind', $2::text, 'ref', ref) from public.effect
		union all select json_build_object('kind', $3::text, 'id', id, 'name', node, 'then', began, 'claim', at) from public.claim
		union all select json_build_object('kind', $4::text, 'id', id, 'then', at) from public.stored
		union all select json_build_object('kind', $5::text, 'id', id, 'ref', payload -> 'ref', 'name', state, 'n', attempt,
		                                   'text', left(last_error, 100)) from pgwork.jobs`,
		history.Ledger, history.Effect, history.Claim, history.Stored, history.Row)
	events, err := pgx.CollectRows(rows, pgx.RowTo[history.Event])
	if err != nil {
		return err
	}
	for _, e := range events {
		c.log.Add(e)
	}
	return c.dumpTables(ctx)
}

func (c *coordinator) dumpTables(ctx context.Context) error {
	for _, table := range []string{"job", "lease", "job_key", "edge", "marker", "step", "turn", "usage", "limit_rule"} {
		var text []byte
		sql := "select coalesce(string_agg(to_json(t)::text, e'\\n'), '') from (select * from pgwork." + table + " limit 100000) t"
		if err := c.pool.QueryRow(ctx, sql).Scan(&text); err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(c.Dir, table+".rows"), text, 0o600); err != nil {
			return err
		}
	}
	return nil
}
