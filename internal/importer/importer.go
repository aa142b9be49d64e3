// Package importer moves unfinished jobs out of another queue's tables in the same database.
//
// A batch is deleted there and enqueued here in one transaction, so an import that is cut short
// loses and doubles nothing, and can be run again.
package importer

import (
	"cmp"
	"context"
	_ "embed"
	"fmt"
	"slices"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/bounds"
	release "github.com/pgwork/pgwork/internal/schema"
	"github.com/pgwork/pgwork/internal/store"
)

const (
	batchJobs  = 1000
	batchBytes = 16 << 20
)

var (
	//go:embed graphile.sql
	graphileJobs string
	//go:embed river.sql
	riverJobs string
)

// Source is another queue's schema.
type Source struct {
	name  string
	table string
	// jobs selects the table's id and the columns that move reads. "stays" is why a job must not
	// move, or null.
	jobs string
}

// Graphile is graphile-worker, from 0.16 on. An empty schema means graphile_worker.
func Graphile(schema string) Source {
	prefix := pgx.Identifier{cmp.Or(schema, "graphile_worker")}.Sanitize() + "."
	return Source{"graphile-worker", prefix + "_private_jobs", fmt.Sprintf(graphileJobs, prefix)}
}

// River is River. With an empty schema its table is found through search_path, as River finds it.
func River(schema string) Source {
	var prefix string
	if schema != "" {
		prefix = pgx.Identifier{schema}.Sanitize() + "."
	}
	return Source{"River", prefix + "river_job", fmt.Sprintf(riverJobs, prefix)}
}

// checkedJobs adds pgwork's limits to the reasons for staying, so that one job can't fail a batch.
func (s Source) checkedJobs() string {
	return fmt.Sprintf(`(select j.*, coalesce(j.stays, case
		when octet_length(j.payload::text) > %[1]d then 'with a payload over %[2]d MiB'
		when octet_length(j.meta::text) > %[3]d then 'with metadata over %[4]d KiB'
		when j.run_at >= '9999-01-01Z' then 'with a run time past the year 9998'
		when exists (
			select from unnest(array[j.task, j.lane, j.group_name, j.key] || array(select jsonb_object_keys(j.meta))) name
			where octet_length(name) not between 1 and %[5]d) then 'with a name or key that is empty or over %[5]d bytes'
		end) as reason from (%[6]s) j)`,
		bounds.MaxPayloadBytes, bounds.MaxPayloadBytes>>20, bounds.MaxMetaBytes, bounds.MaxMetaBytes>>10, bounds.MaxNameBytes, s.jobs)
}

// Plan is what an import would do, as of one moment. It takes 16 bytes for each job.
type Plan struct {
	// Tasks counts the jobs to move, by task.
	Tasks map[string]int
	// Staying counts the other unfinished jobs, by why they stay.
	Staying map[string]int

	queue  *pgwork.Queue
	source Source
	jobs   []plannedJob // in the order in which the source would run them
}

type plannedJob struct{ id, bytes int64 }

// NewPlan reads the source, and changes nothing.
func NewPlan(ctx context.Context, q *pgwork.Queue, source Source) (*Plan, error) {
	schema := store.Schema(q.Schema())
	version, err := schema.Version(ctx, q.Pool())
	if err := cmp.Or(err, version.Check(schema, release.Current.Version)); err != nil {
		return nil, err
	}
	p := &Plan{Tasks: map[string]int{}, Staying: map[string]int{}, queue: q, source: source}
	var (
		job          plannedJob
		task, reason string
	)
	tx, err := p.begin(ctx)
	if err != nil {
		return nil, err
	}
	defer tx.Rollback(ctx)
	rows, _ := tx.Query(ctx, `
		select id, octet_length(concat(payload, meta, errors)), task, coalesce(reason, '')
		from `+source.checkedJobs()+` j order by priority, run_at, id`)
	_, err = pgx.ForEachRow(rows, []any{&job.id, &job.bytes, &task, &reason}, func() error {
		if reason != "" {
			p.Staying[reason]++
		} else {
			p.Tasks[task]++
			p.jobs = append(p.jobs, job)
		}
		return nil
	})
	if store.HasCode(err, "42P01") {
		return nil, fmt.Errorf("%s's table %s is not in this database: %w", source.name, source.table, err)
	} else if store.HasCode(err, "42501") {
		return nil, fmt.Errorf("this role can't see all of %s's jobs; connect as the owner of %s: %w", source.name, source.table, err)
	} else if err != nil {
		return nil, fmt.Errorf("reading %s's jobs: %w", source.name, err)
	}
	return p, nil
}

// begin turns row security off, which makes it an error where it would hide jobs. It also lifts the
// server's timeout, as a plan reads every job.
func (p *Plan) begin(ctx context.Context) (pgx.Tx, error) {
	return p.queue.Pool().BeginTx(ctx, pgx.TxOptions{
		BeginQuery: "begin isolation level read committed; set local row_security = off; set local statement_timeout = 0",
	})
}

// Len returns how many jobs are to move.
func (p *Plan) Len() int { return len(p.jobs) }

// Result is what an import has committed.
type Result struct {
	// Moved counts the jobs that moved, by task.
	Moved map[string]int
	// Keyless counts those among them that lost their key, because a job here already had it.
	Keyless int
	// Missed counts planned jobs that the source started, removed or had locked in the meantime.
	Missed int
}

// Run moves the planned jobs, and tells progress how many more it has dealt with after each batch.
// The result is good even with an error, but for a batch whose commit got no answer.
func (p *Plan) Run(ctx context.Context, progress func(jobs int)) (Result, error) {
	result := Result{Moved: map[string]int{}}
	for rest := p.jobs; len(rest) > 0; {
		var batch []int64
		for bytes := int64(0); len(rest) > 0 && len(batch) < batchJobs && bytes < batchBytes; rest = rest[1:] {
			batch, bytes = append(batch, rest[0].id), bytes+rest[0].bytes
		}
		if err := p.moveBatch(ctx, batch, &result); err != nil {
			return result, fmt.Errorf("moving %s's jobs: %w", p.source.name, err)
		}
		progress(len(batch))
	}
	return result, nil
}

// moveBatch neither merges a job into one that has its key nor drops it, since either would lose a
// payload. It takes the batch back and moves it again, in the same order, without those keys.
func (p *Plan) moveBatch(ctx context.Context, ids []int64, result *Result) error {
	for keyless := []int64{}; ; {
		tasks, clashed, err := p.move(ctx, ids, keyless)
		if err != nil {
			return err
		} else if len(clashed) > 0 {
			keyless = append(keyless, clashed...)
			continue
		}
		for id, task := range tasks {
			if result.Moved[task]++; slices.Contains(keyless, id) {
				result.Keyless++
			}
		}
		result.Missed += len(ids) - len(tasks)
		return nil
	}
}

// move returns the tasks of the jobs that it moved, by their old ids, or else moves none and returns
// the jobs whose keys are taken.
func (p *Plan) move(ctx context.Context, ids, keyless []int64) (tasks map[int64]string, clashed []int64, err error) {
	tx, err := p.begin(ctx)
	if err != nil {
		return nil, nil, err
	}
	defer tx.Rollback(ctx)
	// Left to itself, the planner reads the whole table for every batch.
	if _, err := tx.Exec(ctx, `set local enable_seqscan = off; set local jit = off`); err != nil {
		return nil, nil, err
	}

	// The jobs are read in a later statement, which sees every change made before they were locked.
	var locked []int64
	if err := tx.QueryRow(ctx, `select array(select id from `+p.source.table+` where id = any ($1) for update skip locked)`,
		ids).Scan(&locked); err != nil {
		return nil, nil, err
	}
	schema := store.Schema(p.queue.Schema())
	rows, _ := tx.Query(ctx, `
		with moving as (
			select j.id, j.task, j.payload, row_number() over (order by j.priority, j.run_at, j.id) as n,
				jsonb_strip_nulls(jsonb_build_object(
					'at', greatest(j.run_at, 'epoch'), 'priority', j.priority, 'lane', j.lane, 'group', j.group_name,
					'attempts', j.attempts, 'max_attempts', j.max_attempts, 'meta', j.meta,
					'key', case when j.id <> all ($2) then j.key end, 'mode', 'unique',
					'errors', (
						select jsonb_agg(jsonb_build_object('attempt', e -> 'attempt', 'at', e -> 'at',
							'error', left(e ->> 'error', case when octet_length(e ->> 'error') > 8192 then 2048 else 8192 end)))
						from unnest(j.errors) e))) as options
			from `+p.source.checkedJobs()+` j where j.id = any ($1) and j.reason is null
		), removed as (
			delete from `+p.source.table+` where id = any (array(select id from moving))
		), added as materialized (
			select (`+schema.SQL("pgwork.enqueue")+`(
				array_agg(task order by n), array_agg(payload order by n), array_agg(options order by n))).existing
			from moving having count(*) > 0
		)
		select id, task, coalesce(existing[n], false) from moving, added`, locked, keyless)
	var (
		id       int64
		task     string
		existing bool
	)
	tasks = map[int64]string{}
	_, err = pgx.ForEachRow(rows, []any{&id, &task, &existing}, func() error {
		if tasks[id] = task; existing {
			clashed = append(clashed, id)
		}
		return nil
	})
	if err != nil || len(clashed) > 0 {
		return nil, clashed, err
	}
	return tasks, nil, tx.Commit(ctx)
}
