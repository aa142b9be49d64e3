package test

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/internal/schema"
	"github.com/pgwork/pgwork/internal/store"
)

func (f *fixture) upgrade(ctx context.Context, r release) error {
	return r.Migrate(ctx, f.pool, store.Schema(f.Schema()))
}

func (f *fixture) installedVersion() store.Version {
	f.t.Helper()
	v, err := store.Schema(f.Schema()).Version(f.ctx, f.pool)
	require.NoError(f.t, err)
	return v
}

// catalog describes everything in the queue's schema, with its privileges.
func (f *fixture) catalog() []string {
	f.t.Helper()
	return queryOne[[]string](f, `
		with space as (select oid from pg_namespace where nspname = $1),
		     class as (select c.oid as id, c.* from pg_class c, space where c.relnamespace = space.oid)
		select array(
			select concat_ws(' ', relname, relkind, reloptions, relacl, pg_get_indexdef(id), pg_get_viewdef(id)) from class
			union all
			select concat_ws(' ', relname, attnum, attname, format_type(atttypid, atttypmod), attnotnull, attstorage,
				attcollation::regcollation, pg_get_expr(adbin, adrelid))
			from class join pg_attribute on attrelid = id and attnum > 0 left join pg_attrdef on (adrelid, adnum) = (id, attnum)
			union all
			select concat_ws(' ', conname, translate(pg_get_constraintdef(c.oid), '()', '')) from pg_constraint c, space where connamespace = space.oid
			union all
			select pg_get_triggerdef(t.oid) from pg_trigger t join class on tgrelid = id
			union all
			select concat_ws(' ', typname, enumsortorder, enumlabel) from pg_enum join pg_type t on t.oid = enumtypid, space where typnamespace = space.oid
			union all
			select concat_ws(' ', pg_get_functiondef(p.oid), proacl) from pg_proc p, space where pronamespace = space.oid
			order by 1)`, f.Schema())
}

func TestRollingDeployFromTheLastRelease(t *testing.T) {
	t.Parallel()
	last := buildLastRelease(t)
	fresh := newFixture(t).catalog()
	for name, road := range roads {
		t.Run(name, func(t *testing.T) {
			f := openFixture(t, pgtest.Database(t), pgwork.Options{})
			f.exec(`create table ledger (n int)`)
			seeder := last.start(t, f.url, "seed")
			const seeded = `select array_agg(to_jsonb(j) order by id) from pgwork.jobs j where task <> 'load'`
			before, oldCatalog := queryOne[[]string](f, seeded), f.catalog()
			require.Equal(t, 7, queryOne[int](f, `select count(distinct state) from pgwork.jobs`))
			const files = `select array_agg(relfilenode) from pg_class where relnamespace = 'pgwork'::regnamespace`
			filesBefore := queryOne[[]uint32](f, files)

			oldWorker, producer := last.start(t, f.url, "work"), last.start(t, f.url, "produce", "100")
			awaitMore := func() {
				f.awaitSQL(`select count(*) > $1::int + 20 from ledger`, queryOne[int](f, `select count(*) from ledger`))
			}
			awaitMore()
			require.NoError(t, road(t, thisRelease(), f.pool))
			assert.Equal(t, store.Version{Version: schema.Current.Version, OldestClient: schema.Current.Version - 1}, f.installedVersion())
			assert.Subset(t, queryOne[[]uint32](f, files), filesBefore, "no table or index is rewritten")
			for i, job := range before { // the view may have gained columns
				assert.True(t, queryOne[bool](f, `select ($1::text::jsonb @> $2::text::jsonb)`, queryOne[[]string](f, seeded)[i], job), job)
			}
			upgraded := f.catalog()
			assert.Subset(t, upgraded, slices.DeleteFunc(slices.Clone(fresh), isVersionStamp))
			for _, entry := range upgraded {
				if !slices.Contains(fresh, entry) && !isVersionStamp(entry) {
					assert.True(t, strings.HasPrefix(entry, "CREATE OR REPLACE FUNCTION") && slices.Contains(oldCatalog, entry),
						"only the last release's functions are left over: %.200s", entry)
				}
			}

			awaitMore()
			oldWorker.stop()
			oldWorker = last.start(t, f.url, "work") // it restarts, and calls its own Migrate
			awaitMore()
			f.start(pgwork.WorkOptions{}, pgwork.Task[int]{Name: "load"}.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
				return pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error {
					_, err := tx.Exec(ctx, `insert into ledger values ($1)`, job.Payload)
					return errors.Join(err, job.Complete(ctx, tx))
				})
			}))
			awaitMore()
			oldWorker.stop()
			awaitMore()
			produced, _, _ := strings.Cut(producer.stop(), " ")
			f.awaitSQL(`select not exists (select from pgwork.jobs where task = 'load')`)
			assert.Equal(t, produced+" "+produced, queryOne[string](f, `select count(*) || ' ' || count(distinct n) from ledger`))

			// What the last release stored, this one runs.
			seeder.stop()
			_, err := admin.New(f.Queue).Retry(f.ctx, admin.Filter{Tasks: []string{"still"}})
			require.NoError(t, err)
			finish := func(ctx context.Context, job *pgwork.Job[string]) error {
				step, err := pgwork.Step(ctx, job, "step", func(context.Context) (string, error) { return "new", nil })
				return errors.Join(err, job.SetResult(step))
			}
			f.start(pgwork.WorkOptions{}, pgwork.Task[string]{Name: "still", Keep: time.Hour}.Handler(finish),
				pgwork.Task[string]{Name: "unworked", Keep: time.Hour}.Handler(finish))
			f.awaitSQL(`select count(*) = $1 from pgwork.jobs where state = 'succeeded'`, len(before))
			assert.Equal(t, 2, queryOne[int](f, `select count(*) from pgwork.jobs where result::text like '%last release%'`), "stored steps")
		})
	}
}

func isVersionStamp(entry string) bool { return strings.Contains(entry, "pgwork.schema_version(") }

func TestEveryRoadGivesOneCatalog(t *testing.T) {
	t.Parallel()
	next, afterNext := trialRelease(t, 1, ""), trialRelease(t, 1, "", "")
	catalogAfter := func(road string, releases ...release) []string {
		f := openFixture(t, pgtest.Database(t), pgwork.Options{})
		for _, r := range releases {
			require.NoError(t, roads[road](t, r, f.pool), road)
		}
		assert.Equal(t, releases[len(releases)-1].Version, f.installedVersion().Version)
		return slices.DeleteFunc(f.catalog(), isVersionStamp)
	}
	want := catalogAfter("Migrate", afterNext)
	assert.NotEqual(t, want, catalogAfter("Migrate", next))
	assert.Equal(t, want, catalogAfter("Migrate", thisRelease(), next, afterNext))
	for road := range roads {
		assert.Equal(t, want, catalogAfter(road, thisRelease(), afterNext, afterNext), road)
	}
}

func TestEveryMigrationIsIncludedInItsPlace(t *testing.T) {
	t.Parallel()
	names, err := filepath.Glob("migrations/*")
	require.NoError(t, err)
	assert.Equal(t, schema.Current.Version, len(names)+1)
	assert.Equal(t, names, regexp.MustCompile(`migrations/\S+`).FindAllString(readPage(t, "schema.sql"), -1))
	for i, name := range names {
		assert.Contains(t, name, fmt.Sprintf("/%04d_", i+2))
	}
}

func TestAnOldScriptOrAFailedUpgradeChangesNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	require.NoError(t, f.upgrade(f.ctx, trialRelease(t, 1, "")))
	app := openFixture(t, f.url, pgwork.Options{Schema: "public"})
	app.exec(`create function whoami() returns name language sql security definer as 'select current_user'`)
	queueBefore, appBefore := f.catalog(), app.catalog()
	for name, road := range roads {
		if name != "Migrate" { // which leaves a newer schema alone
			assert.ErrorContains(t, road(t, thisRelease(), f.pool), "newer than this script")
		}
		assert.ErrorContains(t, road(t, trialRelease(t, 1, "", "", "select 1 / 0;"), f.pool), "division by zero")
		assert.Equal(t, queueBefore, f.catalog(), name)
		assert.Equal(t, appBefore, app.catalog(), name)
	}
}

func TestUpgradeMakesAutovacuumGiveWay(t *testing.T) {
	t.Parallel()
	server := pgtest.Cluster(t, "autovacuum_naptime=1")
	f := openFixture(t, server.URL, pgwork.Options{}).migrated()
	f.exec(`alter table pgwork.job set (autovacuum_vacuum_cost_delay = 100, autovacuum_vacuum_cost_limit = 1)`)
	f.exec(`select count(pgwork.add_job('t', to_json(repeat('x', 1000)))) from generate_series(1, 5000)`)
	f.pool.Reset() // a session reports its statistics when it ends
	f.awaitSQL(`select exists (select from pg_stat_progress_vacuum where relid = 'pgwork.job'::regclass)`)
	require.NoError(t, f.upgrade(f.ctx, trialRelease(t, 1, "")))
	assert.Contains(t, server.Log(), "canceling autovacuum task")
}

// A worker's transactions take the tables in either order.
func TestUpgradeDeadlocksWithNobody(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tx := f.begin()
	f.addIn(tx, plainTask.With(0))
	outcome := make(chan error, 1)
	go func() { outcome <- roads["psql -1 -f"](t, trialRelease(t, 1, ""), f.pool) }()
	f.awaitSQL(upgradeWaits)
	_, err := tx.Exec(f.ctx, `select from pgwork.jobs`) // the upgrade has locked this
	require.NoError(t, err)
	require.NoError(t, tx.Commit(f.ctx))
	require.NoError(t, receive(t, outcome))
}

// upgradeWaits is true once an upgrade has begun to take its locks.
const upgradeWaits = `select exists (select from pg_locks l join pg_stat_activity a using (pid)
	where a.datname = current_database() and (l.mode = 'AccessExclusiveLock' and not l.granted or a.wait_event = 'PgSleep'))`

func TestUpgradeGivesWayToALongTransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	task := pgwork.Task[int]{Name: "t"}
	handler, ran := recording(task)
	f.start(pgwork.WorkOptions{}, handler)
	open := f.begin()
	f.addIn(open, task.With(-1))

	next := trialRelease(t, 1, "")
	ctx, giveUp := context.WithCancel(f.ctx)
	defer giveUp()
	outcomes := make(chan error, 1)
	go func() { outcomes <- f.upgrade(ctx, next) }()
	for try := range 2 {
		f.awaitSQL(upgradeWaits)
		f.add(task.With(try)) // may queue behind the upgrade, until that lets go
		assert.Equal(t, try, receive(t, ran).Payload)
	}
	giveUp()
	require.ErrorIs(t, receive(t, outcomes), context.Canceled)
	f.awaitSQL(`select not (` + upgradeWaits + `)`)
	assert.Equal(t, schema.Current.Version, f.installedVersion().Version)

	go func() { outcomes <- f.upgrade(f.ctx, next) }()
	f.awaitSQL(upgradeWaits)
	require.NoError(t, open.Commit(f.ctx))
	require.NoError(t, receive(t, outcomes))
	assert.Equal(t, next.Version, f.installedVersion().Version)
	assert.Equal(t, -1, receive(t, ran).Payload)
}

func TestErrSchemaSaysWhichSideIsBehind(t *testing.T) {
	t.Parallel()
	task := pgwork.Task[int]{Name: "t"}
	handler, _ := recording(task)
	refused := func(err error, cure string) {
		t.Helper()
		assert.ErrorIs(t, err, pgwork.ErrSchema)
		assert.ErrorContains(t, err, cure)
	}
	f := openFixture(t, pgtest.Database(t), pgwork.Options{})
	_, err := f.Enqueue(f.ctx, f.pool, task.With(1))
	refused(err, "run Migrate")
	refused(f.start(pgwork.WorkOptions{}, handler).wait(), "run Migrate")
	refused(f.migrated().installedVersion().Check("pgwork", schema.Current.Version+1), "run Migrate")

	running := f.start(pgwork.WorkOptions{Lease: time.Second}, handler).listening()
	require.NoError(t, f.upgrade(f.ctx, trialRelease(t, schema.Current.Version+1, "")))
	refused(running.wait(), "upgrade pgwork")
	refused(f.Migrate(f.ctx), "upgrade pgwork")
	id := f.add(task.With(1))
	refused(f.start(pgwork.WorkOptions{}, handler).wait(), "upgrade pgwork")
	assert.Equal(t, pgwork.StateReady, f.job(id).State)
}
