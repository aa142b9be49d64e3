package test

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/internal/store"
)

// trialRelease is a made-up release, versions ahead of the real one. Each version adds a column to
// the job table, and its steps fail if they run twice.
func trialRelease(t *testing.T, version, oldestClient int) store.Release {
	t.Helper()
	require.Equal(t, 1, store.ClientVersion, "the trial's steps must follow the real ones")
	script, err := pgwork.MigrationSQL("")
	require.NoError(t, err)
	edit := func(old, changed string) {
		require.Equal(t, 1, strings.Count(script, old), old)
		script = strings.Replace(script, old, changed, 1)
	}
	var steps []string
	var columns string
	for v := 2; v <= version; v++ {
		column := fmt.Sprintf("trial_%d integer not null default %[1]d", v)
		steps, columns = append(steps, "alter table job add "+column+";"), columns+", "+column
	}
	edit("\n) with (fillfactor", "\n"+columns+") with (fillfactor")
	edit(`'pgwork.version', '1'`, fmt.Sprintf(`'pgwork.version', '%d'`, version))
	edit(`'pgwork.oldest_client', '1'`, fmt.Sprintf(`'pgwork.oldest_client', '%d'`, oldestClient))
	edit("  elsif to_regtype(", "-- Upgrade steps go here.\n  elsif to_regtype(")
	return store.Release{Schema: script, Steps: steps}
}

func (f *fixture) upgrade(ctx context.Context, release store.Release) error {
	return release.Migrate(ctx, f.pool, store.Schema(f.Schema()))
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

func TestUpgradeUnderLoadKeepsEveryJob(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	f.exec(`create table ledger (n int)`)

	still := pgwork.Task[string]{Name: "still", Keep: time.Hour, Backoff: func(int) time.Duration { return time.Hour }}
	handler, runs := holding(t, still)
	f.start(pgwork.WorkOptions{}, handler)
	run := func(spec pgwork.Spec) *heldRun[string] { f.add(spec); return receive(t, runs) }
	end := func(spec pgwork.Spec, err error, state pgwork.State) int64 {
		r := run(spec)
		require.NoError(t, r.SetResult("result"))
		r.finish(err)
		return f.awaitState(r.ID, state).ID
	}
	end(still.With("kept"), nil, pgwork.StateSucceeded)
	end(still.With("backing off"), errors.New("once"), pgwork.StateScheduled)
	dead := end(still.With("dead"), pgwork.Permanent(errors.New("for good")), pgwork.StateDead)
	running := run(still.With("running").Lane("line").Debounce("key").Meta("a", "b"))
	behind := f.addAll(still.With("in line").Lane("line"), still.With("successor").Debounce("key"), still.With("child").After(running.ID))
	f.addAll(still.With("orphan").After(dead), pgwork.Task[int]{Name: "unworked"}.With(1).Group("g").Priority(3))
	require.NoError(t, f.Cancel(f.ctx, f.pool, f.add(still.With("canceled").Delay(time.Hour))))
	const others = `select array_agg(j::text order by id) from pgwork.jobs j where task <> 'load'`
	before := queryOne[[]string](f, others)
	require.Equal(t, 7, queryOne[int](f, `select count(distinct state) from pgwork.jobs`))

	load := pgwork.Task[int]{Name: "load", MaxAttempts: 1, Keep: time.Hour}
	loadHandler := load.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		return pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error {
			_, err := tx.Exec(ctx, `insert into ledger values ($1)`, job.Payload)
			return errors.Join(err, job.Complete(ctx, tx))
		})
	})
	loadWorker := f.start(pgwork.WorkOptions{Concurrency: 2}, loadHandler)
	var producers errgroup.Group
	var produced atomic.Int64
	var enough atomic.Bool
	t.Cleanup(func() { enough.Store(true); _ = producers.Wait() })
	for range 6 {
		producers.Go(func() error {
			for !enough.Load() { // each waits for its job, so that no backlog grows on a slow machine
				n := int(produced.Add(1))
				receipt, err := f.Enqueue(f.ctx, f.pool, load.With(n).Unique(fmt.Sprint(n)).Lane(fmt.Sprint(n%4)))
				if err != nil {
					return err
				} else if job, err := f.Wait(f.ctx, receipt.ID); err != nil || job.State != pgwork.StateSucceeded {
					return errors.Join(err, fmt.Errorf("job %d didn't succeed: %+v", receipt.ID, job))
				}
			}
			return nil
		})
	}
	const moreDone = `select count(*) >= $1::int + 10 from ledger`
	f.awaitSQL(moreDone, 0)

	migrator := openFixture(t, f.url, pgwork.Options{})
	release := trialRelease(t, 3, 1)
	ctx, cancel := context.WithTimeout(f.ctx, patience)
	defer cancel()
	var migrations errgroup.Group
	for range 3 {
		migrations.Go(func() error { return migrator.upgrade(ctx, release) })
	}
	require.NoError(t, migrations.Wait())
	assert.Equal(t, store.Version{Version: 3, OldestClient: 1}, f.installedVersion())
	assert.Equal(t, before, queryOne[[]string](f, others))

	f.awaitSQL(moreDone, produced.Load())
	loadWorker.stop()
	f.migrated().start(pgwork.WorkOptions{}, loadHandler) // the old program restarts
	enough.Store(true)
	require.NoError(t, producers.Wait())
	assert.Equal(t, []int64{produced.Load(), produced.Load()}, queryOne[[]int64](f, `select array[count(*), count(distinct n)] from ledger`))

	running.finish(nil)
	for range behind {
		receive(t, runs).finish(nil)
	}
	for _, id := range append(behind, running.ID) {
		assert.Equal(t, 1, f.awaitState(id, pgwork.StateSucceeded).Attempt)
	}
}

func TestEveryRoadGivesOneCatalog(t *testing.T) {
	t.Parallel()
	second, third := trialRelease(t, 2, 1), trialRelease(t, 3, 1)
	fresh := openFixture(t, pgtest.Database(t), pgwork.Options{})
	require.NoError(t, fresh.upgrade(fresh.ctx, third))
	want := fresh.catalog()

	stepwise := newFixture(t)
	assert.NotEqual(t, want, stepwise.catalog())
	require.NoError(t, stepwise.upgrade(stepwise.ctx, second))
	require.NoError(t, stepwise.upgrade(stepwise.ctx, third))
	assert.Equal(t, want, stepwise.catalog())
	takeTour(stepwise)

	byHand := openFixture(t, pgtest.Database(t), pgwork.Options{})
	first, err := pgwork.MigrationSQL("")
	require.NoError(t, err)
	for _, script := range []string{first, third.Script("pgwork"), third.Script("pgwork")} {
		_, err := byHand.client("psql", script, "-X", "--set=ON_ERROR_STOP=1")
		require.NoError(t, err)
	}
	assert.Equal(t, want, byHand.catalog())
}

// Unless told otherwise, psql goes on after an error.
func TestAnOldScriptInPsqlChangesNothing(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{})
	require.NoError(t, f.upgrade(f.ctx, trialRelease(t, 2, 1)))
	app := openFixture(t, f.url, pgwork.Options{Schema: "public"})
	app.exec(`create function whoami() returns name language sql security definer as 'select current_user'`)
	queueBefore, appBefore := f.catalog(), app.catalog()

	old, err := pgwork.MigrationSQL("")
	require.NoError(t, err)
	_, err = f.client("psql", old, "-X")
	require.NoError(t, err)
	assert.Contains(t, f.logs.String(), "newer than this script")
	assert.Equal(t, queueBefore, f.catalog())
	assert.Equal(t, len(appBefore), len(app.catalog()), "objects in the application's schema")
	assert.Subset(t, app.catalog(), appBefore)
}

func TestUpgradeGivesWayToALongTransaction(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	task := pgwork.Task[int]{Name: "t"}
	handler, ran := recording(task)
	f.start(pgwork.WorkOptions{}, handler)
	open := f.begin()
	f.addIn(open, task.With(-1))

	release := trialRelease(t, 2, 1)
	ctx, giveUp := context.WithCancel(f.ctx)
	defer giveUp()
	outcomes := make(chan error, 1)
	go func() { outcomes <- f.upgrade(ctx, release) }()
	const waiting = `select exists (select from pg_locks where not granted and mode = 'AccessExclusiveLock'
		and database = (select oid from pg_database where datname = current_database()))`
	for try := range 2 {
		f.awaitSQL(waiting)
		f.add(task.With(try)) // queues behind the migration, until that lets go
		assert.Equal(t, try, receive(t, ran).Payload)
	}
	giveUp()
	require.ErrorIs(t, receive(t, outcomes), context.Canceled)
	assert.Equal(t, 1, f.installedVersion().Version)

	go func() { outcomes <- f.upgrade(f.ctx, release) }()
	f.awaitSQL(waiting)
	f.awaitSQL(`select not (` + waiting + `)`)
	require.NoError(t, open.Commit(f.ctx))
	require.NoError(t, receive(t, outcomes))
	assert.Equal(t, 2, f.installedVersion().Version)
	assert.Equal(t, -1, receive(t, ran).Payload)
}

func TestAFailedUpgradeChangesNothing(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	before := f.catalog()
	release := trialRelease(t, 3, 1)
	release.Steps[1] = "perform 1 / 0;"
	require.ErrorContains(t, f.upgrade(f.ctx, release), "division by zero")
	assert.Equal(t, before, f.catalog())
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
	refused(f.migrated().installedVersion().Check("pgwork", 2), "run Migrate")

	running := f.start(pgwork.WorkOptions{Lease: time.Second}, handler).listening()
	require.NoError(t, f.upgrade(f.ctx, trialRelease(t, 2, 2)))
	refused(running.wait(), "upgrade pgwork")
	refused(f.Migrate(f.ctx), "upgrade pgwork")
	id := f.add(task.With(1))
	refused(f.start(pgwork.WorkOptions{}, handler).wait(), "upgrade pgwork")
	assert.Equal(t, pgwork.StateReady, f.job(id).State)
}
