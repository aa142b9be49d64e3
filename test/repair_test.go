package test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// What operators do to a schema besides migrating it.

// diagnosis returns what the doctor finds in one check, as text.
func (f *fixture) diagnosis(name string) (text string) {
	f.t.Helper()
	checks, err := admin.New(f.Queue).Doctor(f.ctx, nil)
	require.NoError(f.t, err)
	for _, check := range checks {
		if check.Name == name && len(check.Problems) > 0 {
			text = fmt.Sprint(check.Problems)
		}
	}
	return text
}

// lockAllTables holds every table of the queue until the test ends.
func (f *fixture) lockAllTables() {
	f.t.Helper()
	tables := queryOne[string](f, `select string_agg(format('%I.%I', schemaname, tablename), ', ') from pg_tables where schemaname = $1`, f.Schema())
	_, err := f.begin().Exec(f.ctx, `lock `+tables)
	require.NoError(f.t, err)
}

func TestMigrateMendsARestoreWithoutPrivileges(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	dump, err := f.client("pg_dump", "", "--format=custom")
	require.NoError(t, err)
	restored := openFixture(t, pgtest.Database(t), pgwork.Options{})
	_, err = restored.client("pg_restore", dump, "--no-acl")
	require.NoError(t, err)
	assert.Contains(t, restored.diagnosis("schema"), "every role may call")

	role, roleURL := restored.newRole()
	restored.exec(`grant usage on schema pgwork to ` + role)
	stranger := openFixture(t, roleURL, pgwork.Options{})
	assert.ErrorContains(t, stranger.Migrate(f.ctx), "as the role that owns its functions")
	assert.Equal(t, f.catalog(), restored.migrated().catalog())
	assert.Empty(t, restored.diagnosis("schema"))
	_, err = stranger.Enqueue(f.ctx, stranger.pool, taskA.With(0))
	assert.ErrorContains(t, err, "permission denied")
	stranger.migrated()
}

func TestMigrateMendsARenamedSchema(t *testing.T) {
	t.Parallel()
	const name = `The "Old" Queue`
	f := newFixture(t)
	f.add(taskA.With(1))
	f.exec(`create function pgwork.left_by_an_upgrade() returns name language sql security definer
		set search_path = pgwork, pg_temp as 'select current_schema()'`)
	f.exec(`create function pgwork.not_the_queues() returns name language sql security definer
		set search_path = public as 'select current_schema()'`)
	f.exec(`alter schema pgwork rename to "The ""Old"" Queue"`)
	f.migrated() // a new queue takes the name
	renamed := openFixture(t, f.url, pgwork.Options{Schema: name})
	assert.Contains(t, renamed.diagnosis("schema"), "renamed")

	renamed.migrated().add(taskA.With(2))
	assert.Empty(t, renamed.diagnosis("schema"))
	assert.Equal(t, []int{1, 2}, renamed.payloadsRun(oneAtATime))
	assert.Zero(t, f.jobsInView())
	assert.Equal(t, name+" public true", queryOne[string](f, `select concat_ws(' ', "The ""Old"" Queue".left_by_an_upgrade(),
		"The ""Old"" Queue".not_the_queues(), has_function_privilege('public', '"The ""Old"" Queue".not_the_queues()', 'execute')::text)`))

	f.exec(`alter schema pgwork rename to busy`)
	busy := openFixture(t, f.url, pgwork.Options{Schema: "busy"})
	busy.lockAllTables()
	busy.migrated()
}

func TestOwnerTurnsNotificationsOffWithoutASuperuser(t *testing.T) {
	t.Parallel()
	root := openFixture(t, pgtest.Database(t), pgwork.Options{})
	role, roleURL := root.newRole()
	root.exec(`create schema pgwork authorization ` + role)
	owner := openFixture(t, roleURL, pgwork.Options{}).migrated()
	producer := openFixture(t, roleURL, pgwork.Options{}, oneConnection)
	listener := root.begin().Conn()
	_, err := listener.Exec(root.ctx, `rollback; listen pgwork`)
	require.NoError(t, err)
	notifies := func(setting string) (heard bool) {
		producer.exec(`begin; ` + setting + `; select pgwork.add_job('a'); commit`)
		producer.exec(`notify pgwork, 'end'`)
		for {
			n, err := listener.WaitForNotification(root.ctx)
			require.NoError(t, err)
			if n.Payload == "end" {
				return heard
			}
			heard = true
		}
	}
	for range 7 { // by then the producer's plans are cached
		require.True(t, notifies(""))
	}

	owner.exec(`select pgwork.set_notify(false)`)
	assert.False(t, notifies(""))
	assert.True(t, notifies("set local pgwork.notify = on"))
	assert.False(t, notifies(""))
	require.NoError(t, owner.upgrade(root.ctx, trialRelease(t, 1, "")))
	assert.False(t, notifies(""), "an upgrade keeps the choice")
	assert.Contains(t, owner.diagnosis("listen"), `"pgwork".set_notify(true)`)

	owner.exec(`select pgwork.set_notify(true)`)
	assert.True(t, notifies(""))
	assert.False(t, notifies("set local pgwork.notify = off"))
}
