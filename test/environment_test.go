package test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/internal/store"
)

// awkwardText must survive every quoting that pgx, an array literal or JSON applies.
const awkwardText = `é 'q' "d" \n\ {a,b} $1 NULL 🙂`

// A tour uses every feature once, and checks what came of it.
type tour struct {
	// producer enqueues, cancels and waits. worker works, and sets limits and schedules.
	producer, worker *fixture
	opts             pgwork.WorkOptions

	mu  sync.Mutex
	ran map[string][]string // payloads, by task
}

func takeTour(f *fixture) *testWorker {
	f.t.Helper()
	return (&tour{producer: f, worker: f}).take()
}

func tourTask(name string) pgwork.Task[string] {
	return pgwork.Task[string]{Name: name, Keep: time.Hour, Backoff: func(int) time.Duration { return time.Millisecond }}
}

func (r *tour) note(name, payload string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.ran[name] = append(r.ran[name], payload)
}

func (r *tour) seen(name string) []string {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.ran[name]
}

func (r *tour) handlers() []pgwork.Handler {
	on := func(task pgwork.Task[string], fn func(context.Context, *pgwork.Job[string]) error) pgwork.Handler {
		return task.Handler(func(ctx context.Context, job *pgwork.Job[string]) error {
			r.note(job.Task, job.Payload)
			return fn(ctx, job)
		})
	}
	succeed := func(context.Context, *pgwork.Job[string]) error { return nil }
	return []pgwork.Handler{
		on(pgwork.Task[string]{Name: "plain"}, succeed),
		on(tourTask(awkwardText), succeed),
		on(tourTask("lane"), succeed),
		on(tourTask("tick"), succeed),
		on(tourTask("doomed"), func(context.Context, *pgwork.Job[string]) error { return errors.New(awkwardText) }),
		on(tourTask("endless"), func(ctx context.Context, _ *pgwork.Job[string]) error { <-ctx.Done(); return ctx.Err() }),
		on(tourTask("flow"), func(ctx context.Context, job *pgwork.Job[string]) error {
			stored, err := pgwork.Step(ctx, job, awkwardText, func(context.Context) (string, error) {
				r.note("step", "")
				return awkwardText, nil
			})
			if err != nil {
				return err
			} else if len(r.seen("flow")) == 1 {
				return pgwork.SnoozeGroup(time.Millisecond)
			}
			job.Then(tourTask("lane").With("then").Lane("line"))
			return job.SetResult(stored)
		}),
		on(tourTask("complete"), func(ctx context.Context, job *pgwork.Job[string]) error {
			job.Then(tourTask("plain").With("completed"))
			return pgx.BeginFunc(ctx, r.worker.pool, func(tx pgx.Tx) error {
				return errors.Join(job.SetResult(awkwardText), job.Complete(ctx, tx))
			})
		}),
		tourTask("batch").BatchHandler(10, func(_ context.Context, jobs []*pgwork.Job[string]) error {
			for _, job := range jobs {
				r.note(job.Task, job.Payload)
			}
			return nil
		}),
	}
}

// take returns the worker, still running.
func (r *tour) take() *testWorker {
	p, t := r.producer, r.producer.t
	t.Helper()
	r.ran = map[string][]string{}
	plain, odd, lane, batch := tourTask("plain"), tourTask(awkwardText), tourTask("lane"), tourTask("batch")

	require.NoError(t, r.worker.LimitTask(p.ctx, r.worker.pool, "batch", pgwork.Limit{Rate: 2, Per: 10 * time.Millisecond}))
	require.NoError(t, r.worker.LimitGroup(p.ctx, r.worker.pool, "tenant:*", pgwork.Limit{Concurrency: 1}))
	require.NoError(t, r.worker.SetSchedule(p.ctx, r.worker.pool, pgwork.Schedule{
		Name: "stored", Cron: "@every 1s", Backfill: time.Minute, Spec: tourTask("tick").With("stored").Priority(1),
	}))

	tx := p.begin()
	p.addIn(tx, plain.With("rolled back"))
	require.NoError(t, tx.Rollback(p.ctx))
	sqlDB := stdlib.OpenDBFromPool(p.pool)
	p.addIn(pgwork.FromSQL(sqlDB), plain.With("database/sql").Delay(time.Millisecond))
	require.NoError(t, sqlDB.Close())
	schema := store.Schema(p.Schema())
	p.exec(schema.SQL(`select pgwork.add_job('plain', '"add_job"'), pgwork.add_job('plain', '"removed"', job_key => 'r')`))
	p.exec(schema.SQL(`select pgwork.remove_job('r'), pgwork.add_jobs(array[('plain', '"add_jobs"', null, null, null, null, 1, null)::pgwork.job_spec])`))
	p.add(plain.With("canceled").Unique("c"))
	require.NoError(t, p.CancelKey(p.ctx, p.pool, "plain", "c"))
	p.add(odd.With("replaced").Debounce(awkwardText))

	first := p.addAll(
		odd.With(awkwardText+"\x00").Debounce(awkwardText).Lane(awkwardText).Group(awkwardText).Meta(awkwardText, awkwardText),
		lane.With("1").Lane("line").Priority(9), lane.With("2").Lane("line"),
		plain.With("unique").UniqueFor("u", time.Hour), plain.With("repeat").Unique("u"),
		batch.With("a"), batch.With("b"), batch.With("c"), tourTask("complete").With(""),
	)
	flow := p.add(tourTask("flow").With("").Group("tenant:1").After(first...))
	doomed := p.add(tourTask("doomed").With("").MaxAttempts(2))
	endless := p.add(tourTask("endless").With(""))
	last := p.add(lane.With("last").Lane("line").After(flow).AfterFinished(doomed, endless))
	due := time.Date(2100, 1, 2, 3, 4, 5, 6000, time.UTC)
	later := p.add(plain.With("later").At(due))

	r.opts.PollInterval = 50 * time.Millisecond
	r.opts.Schedules = []pgwork.Schedule{{Name: "declared", Cron: "@every 1s", Spec: tourTask("tick").With("declared")}}
	w := r.worker.start(r.opts, r.handlers()...)
	await := func(what string, holds func() bool) {
		t.Helper()
		eventually(t, what, func() bool {
			select {
			case <-w.returned:
				require.FailNow(t, "Work returned", "%v", w.wait())
			default:
			}
			return holds()
		})
	}
	await("the workflow ends", func() bool { return p.job(flow).State == pgwork.StateSucceeded && len(r.seen("endless")) > 0 })
	require.NoError(t, p.Cancel(p.ctx, p.pool, endless))
	ctx, cancel := context.WithTimeout(p.ctx, patience)
	defer cancel()
	end, err := p.Wait(ctx, last)
	require.NoError(t, err)
	await("both schedules tick and the plain jobs run", func() bool {
		ticks := strings.Join(r.seen("tick"), " ")
		return strings.Contains(ticks, "stored") && strings.Contains(ticks, "declared") && len(r.seen("plain")) >= 5
	})
	require.NoError(t, r.worker.RemoveSchedule(p.ctx, r.worker.pool, "stored"))

	assert.ElementsMatch(t, []string{"database/sql", "add_job", "add_jobs", "unique", "completed"}, r.seen("plain"))
	assert.Equal(t, []string{awkwardText + "\x00"}, r.seen(awkwardText))
	assert.Equal(t, []string{"1", "2", "then", "last"}, r.seen("lane"))
	assert.ElementsMatch(t, []string{"a", "b", "c"}, r.seen("batch"))
	assert.Len(t, r.seen("flow"), 2)
	assert.Len(t, r.seen("step"), 1)
	assert.Len(t, r.seen("doomed"), 2)
	assert.Equal(t, []int{3, 1, 1}, []int{end.Parents, end.ParentsDead, end.ParentsCanceled})
	assert.Equal(t, awkwardText, p.job(doomed).LastError)
	assert.JSONEq(t, fmt.Sprintf("%q", awkwardText), string(p.job(flow).Result))
	assert.Equal(t, p.job(flow).Result, p.job(first[len(first)-1]).Result)
	got := p.job(first[0])
	assert.Equal(t, []string{awkwardText, awkwardText, awkwardText, awkwardText}, []string{got.Key, got.Lane, got.Group, got.Meta[awkwardText]})
	got = p.job(later)
	assert.True(t, got.RunAt.Equal(due) && got.Tick.IsZero() && got.FinishedAt.IsZero(), "%+v", got)
	return w
}

func execMode(mode pgx.QueryExecMode) func(*pgxpool.Config) {
	return func(c *pgxpool.Config) { c.ConnConfig.DefaultQueryExecMode = mode }
}

func TestEveryExecMode(t *testing.T) {
	t.Parallel()
	for _, mode := range []pgx.QueryExecMode{
		pgx.QueryExecModeCacheStatement, pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeDescribeExec,
		pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol,
	} {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			// Values travel as text in the last two, and this zone's early offsets have seconds.
			f := openFixture(t, pgtest.Database(t), pgwork.Options{}, execMode(mode), func(c *pgxpool.Config) {
				c.ConnConfig.RuntimeParams["timezone"] = "America/Los_Angeles"
				c.ConnConfig.RuntimeParams["intervalstyle"] = "iso_8601"
				if mode == pgx.QueryExecModeCacheDescribe {
					c.ConnConfig.RuntimeParams["standard_conforming_strings"] = "off"
				}
			}).migrated()
			takeTour(f).listening()
		})
	}
}

func TestADatabaseThatIsNotUTF8(t *testing.T) {
	t.Parallel()
	root := openFixture(t, pgtest.Database(t), pgwork.Options{})
	u, err := url.Parse(root.url)
	require.NoError(t, err)
	name := "ascii_" + strings.ToLower(rand.Text())
	root.exec(`create database ` + name + ` template template0 locale 'C' encoding 'SQL_ASCII'`)
	t.Cleanup(func() {
		_, err := root.pool.Exec(context.Background(), `drop database `+name+` with (force)`)
		assert.NoError(t, err)
	})
	u.Path = name
	f := openFixture(t, u.String(), pgwork.Options{}).migrated()
	const text = awkwardText + "<\u2028>" // JSON would escape these, and jsonb then has to convert them
	job := f.job(f.add(tourTask(text).With(text).Lane(text).Meta(text, text)))
	assert.Equal(t, []string{text, text, text}, []string{job.Task, job.Lane, job.Meta[text]})
}

// The other two modes need one server connection for longer than a transaction.
func TestThroughPgBouncer(t *testing.T) {
	t.Parallel()
	const polls = "this worker polls"
	for _, mode := range []pgx.QueryExecMode{pgx.QueryExecModeCacheDescribe, pgx.QueryExecModeExec, pgx.QueryExecModeSimpleProtocol} {
		t.Run(mode.String(), func(t *testing.T) {
			t.Parallel()
			const servers = 3
			pooled := pgtest.PgBouncer(t, pgtest.Database(t), fmt.Sprint("default_pool_size=", servers), "server_round_robin=1")
			f := openFixture(t, pooled, pgwork.Options{}, execMode(mode)).migrated()
			w := takeTour(f)
			eventually(t, "it says that it polls", func() bool { return strings.Contains(f.logs.String(), polls) })
			assert.False(t, w.status.Load().Listening)
			w.stop()
			assert.Equal(t, 1, strings.Count(f.logs.String(), polls))
			assert.NotContains(t, f.logs.String(), "LISTEN connection")

			// The application inherits these connections, and pgx keeps every notification that nobody reads.
			for range servers {
				var listens bool
				var path string
				require.NoError(t, f.begin().QueryRow(f.ctx,
					`select 'pgwork' in (select pg_listening_channels()), current_setting('search_path')`).Scan(&listens, &path))
				assert.False(t, listens, "a pooled connection still listens to the queue")
				assert.Equal(t, `"$user", public`, path)
			}
		})
	}
	t.Run("ListenPool", func(t *testing.T) {
		t.Parallel()
		direct := pgtest.Database(t)
		f := openFixture(t, pgtest.PgBouncer(t, direct), pgwork.Options{}, execMode(pgx.QueryExecModeExec)).migrated()
		opts := pgwork.WorkOptions{ListenPool: pgtest.Pool(t, direct), PollInterval: time.Hour}
		(&tour{producer: f, worker: f, opts: opts}).take().stop()

		task := pgwork.Task[int]{Name: "prompt"}
		handler, ran := recording(task)
		f.start(opts, handler).listening()
		for i := range 3 {
			f.add(task.With(i))
			assert.Equal(t, i, receive(t, ran).Payload)
		}
		assert.NotContains(t, f.logs.String(), polls)
	})
}

func TestPreparedStatementsBehindPgBouncerAreExplained(t *testing.T) {
	t.Parallel()
	const cure = "default_query_exec_mode"
	// With the one server connection wiped after each transaction, no PgBouncer keeps a statement for long.
	pooled := pgtest.PgBouncer(t, newFixture(t).url, "default_pool_size=1", "server_reset_query_always=1")
	f := openFixture(t, pooled, pgwork.Options{})
	task := pgwork.Task[int]{Name: "t"}
	_, err := f.Enqueue(f.ctx, f.pool, task.With(1))
	require.ErrorContains(t, err, cure)

	handler, _ := recording(task)
	w := f.start(pgwork.WorkOptions{}, handler)
	eventually(t, "the worker names the cure", func() bool {
		select {
		case <-w.returned:
			return strings.Contains(fmt.Sprint(w.wait()), cure)
		default:
			return strings.Contains(f.logs.String(), cure)
		}
	})
}

// A cancel request doesn't end a wait for notifications.
func TestTheApplicationsCancelHandlerDoesntHoldUpShutdown(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{}, func(c *pgxpool.Config) {
		c.ConnConfig.BuildContextWatcherHandler = func(conn *pgconn.PgConn) ctxwatch.Handler {
			return &pgconn.CancelRequestContextWatcherHandler{Conn: conn, DeadlineDelay: time.Hour}
		}
	}).migrated()
	handler, _ := recording(pgwork.Task[int]{Name: "t"})
	f.start(pgwork.WorkOptions{}, handler).listening().stop()
}

// newRole makes a role with no privileges, and returns its name and a URL that logs in as it.
func (f *fixture) newRole() (name, dbURL string) {
	f.t.Helper()
	name = "role_" + strings.ToLower(rand.Text())
	f.exec(fmt.Sprintf(`create role %s login password '%[1]s'`, name))
	f.t.Cleanup(func() {
		_, err := f.pool.Exec(context.Background(), fmt.Sprintf(`drop owned by %s cascade; drop role %[1]s`, name))
		assert.NoError(f.t, err)
	})
	u, err := url.Parse(f.url)
	require.NoError(f.t, err)
	u.User = url.UserPassword(name, name)
	return name, u.String()
}

func TestLeastPrivilegeRoles(t *testing.T) {
	t.Parallel()
	root := openFixture(t, pgtest.Database(t), pgwork.Options{})
	login := func() (string, *fixture) {
		name, dbURL := root.newRole()
		return name, openFixture(t, dbURL, pgwork.Options{})
	}
	ownerRole, owner := login()
	producerRole, producer := login()
	workerRole, worker := login()
	denied := func(err error) {
		t.Helper()
		assert.True(t, store.HasCode(err, "42501"), "not denied: %v", err)
	}

	denied(owner.Migrate(owner.ctx))
	root.exec(`create schema pgwork authorization ` + ownerRole)
	owner.migrated().exec(`grant usage on schema pgwork to ` + producerRole + `, ` + workerRole)
	task := pgwork.Task[int]{Name: "t"}
	handler, _ := recording(task)
	_, err := producer.Enqueue(producer.ctx, producer.pool, task.With(1))
	denied(err)
	assert.ErrorContains(t, worker.start(pgwork.WorkOptions{}, handler).wait(), "lacks a grant")

	owner.exec(`grant execute on function pgwork.enqueue, pgwork.enqueue_one, pgwork.add_job, pgwork.add_jobs, pgwork.cancel_job, pgwork.cancel_key,
		pgwork.remove_job(text), pgwork.remove_job(text, text), pgwork.get_jobs, pgwork.unfinished to ` + producerRole)
	owner.exec(`grant execute on all functions in schema pgwork to ` + workerRole)
	require.NoError(t, producer.Migrate(producer.ctx), "with nothing to do, Migrate needs no privilege")
	(&tour{producer: producer, worker: worker}).take().listening().stop()

	for _, statement := range []string{
		`select from pgwork.jobs`, `delete from pgwork.job`, `select pgwork.delete_jobs('{1}')`,
		`select pgwork.set_paused('t', true)`, `set search_path = pgwork; select add_markers(true)`,
	} {
		_, err := producer.pool.Exec(producer.ctx, statement)
		denied(err)
	}
	_, err = worker.pool.Exec(worker.ctx, `delete from pgwork.job`)
	denied(err)
}

// Functions that run as the schema's owner must not pick up a caller's objects.
func TestTheCallersNamesDontShadowTheQueues(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	tx := f.begin()
	_, err := tx.Exec(f.ctx, `create temp table job (id int); create table public.job_key (id int);
		create temp sequence job_id start 1000; create domain pg_temp.label as int`)
	require.NoError(t, err)
	id := f.addIn(tx, pgwork.Task[int]{Name: "t"}.With(1).Unique("k").Lane("l"))
	require.NoError(t, tx.Commit(f.ctx))
	assert.EqualValues(t, 1, id)
	assert.Equal(t, "k", f.job(id).Key)
}

// The queues share a database and their task names, and work at the same time.
func TestAwkwardSchemasInOneDatabase(t *testing.T) {
	t.Parallel()
	dbURL := pgtest.Database(t)
	for i, schema := range []string{`My "Queue"; it's $$ \ $1, pgwork.%s`, "select", strings.Repeat("é", 31) + "x"} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Parallel()
			mode := []pgx.QueryExecMode{pgx.QueryExecModeSimpleProtocol, pgx.QueryExecModeCacheStatement}[i%2]
			f := openFixture(t, dbURL, pgwork.Options{Schema: schema}, execMode(mode)).migrated()
			takeTour(f).listening()
			assert.True(t, queryOne[bool](f, `select exists (select from pg_tables where schemaname = $1)`, schema))
			assert.Zero(t, queryOne[int](f, `select count(*) from pg_tables where schemaname in ('public', 'pgwork')`))
		})
	}
}

func TestMigrateLeavesAnApplicationsSchemaAlone(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{Schema: "public"})
	f.exec(`create function whoami() returns name language sql security definer as 'select current_user'`)
	before := f.catalog()
	require.ErrorContains(t, f.Migrate(f.ctx), "public")
	assert.Equal(t, before, f.catalog())
}

// A published table without a replica identity refuses updates and deletes.
func TestPublicationForAllTables(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Database(t), pgwork.Options{})
	f.exec(`create publication everything for all tables`)
	takeTour(f.migrated())
	assert.Empty(t, queryOne[[]string](f, `select array(select tablename::text from pg_publication_tables
		where not exists (select from pg_index where indisprimary and indrelid = format('%I.%I', schemaname, tablename)::regclass))`))
}

// client runs psql or pg_dump, of the server's version if that was started from local binaries.
func (f *fixture) client(program, stdin string, args ...string) (stdout string, err error) {
	f.t.Helper()
	path, err := exec.LookPath(filepath.Join(queryOne[string](f, `select setting from pg_config where name = 'BINDIR'`), program))
	if err != nil {
		path = program
	}
	cmd := exec.CommandContext(f.ctx, path, append(args, "--dbname="+f.url)...)
	cmd.Stdin, cmd.Stderr = strings.NewReader(stdin), f.logs
	out, err := cmd.Output()
	return string(out), err
}

func TestDumpAndRestoreInTheMiddleOfWork(t *testing.T) {
	t.Parallel()
	const lanes, perLane = 4, 6
	task := pgwork.Task[int]{Name: "entry"}
	// The worker stops dead in each lane's third job, after a step.
	ledger := func(f *fixture, midway func(context.Context) error) pgwork.Handler {
		return task.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
			stepURL, err := pgwork.Step(ctx, job, "where", func(context.Context) (string, error) { return f.url, nil })
			if err == nil && job.Payload/lanes == 2 {
				err = midway(ctx)
			}
			if err != nil {
				return err
			}
			return pgx.BeginFunc(ctx, f.pool, func(tx pgx.Tx) error {
				_, err := tx.Exec(ctx, `insert into ledger (n, step_url) values ($1, $2)`, job.Payload, stepURL)
				return errors.Join(err, job.Complete(ctx, tx))
			})
		})
	}
	f := newFixture(t)
	f.exec(`create table ledger (place serial, n int, step_url text)`)
	jobs := numbered(task, lanes*perLane)
	for i := range jobs {
		jobs[i] = jobs[i].Lane(fmt.Sprint(i % lanes)).Unique(fmt.Sprint(i))
	}
	last := f.add(task.With(-1).After(f.addAll(jobs...)...))
	stopped := make(chan bool, 100)
	opts := pgwork.WorkOptions{Lease: 2 * time.Second, PollInterval: 50 * time.Millisecond}
	w := f.start(opts, ledger(f, func(ctx context.Context) error { stopped <- true; <-ctx.Done(); return ctx.Err() }))
	for range lanes {
		receive(t, stopped)
	}
	dump, err := f.client("pg_dump", "")
	require.NoError(t, err)
	w.stop()

	restored := openFixture(t, pgtest.Database(t), pgwork.Options{})
	_, err = restored.client("psql", dump, "-X", "--set=ON_ERROR_STOP=1")
	require.NoError(t, err)
	assert.Equal(t, f.catalog(), restored.migrated().catalog())
	assert.Equal(t, lanes, queryOne[int](restored, `select count(*) from pgwork.jobs where state = 'running'`))
	again, err := restored.Enqueue(f.ctx, restored.pool, jobs[len(jobs)-1])
	require.NoError(t, err)
	assert.True(t, again.Existing, "keys are restored")

	w = restored.start(opts, ledger(restored, func(context.Context) error { return nil }))
	restored.awaitState(last, stateGone)
	w.stop()
	for lane := range lanes {
		var want []int
		for i := range perLane {
			want = append(want, i*lanes+lane)
		}
		assert.Equal(t, want, queryOne[[]int](restored, `select array_agg(n order by place) from ledger where n % $1 = $2`, lanes, lane))
	}
	assert.Equal(t, -1, queryOne[int](restored, `select n from ledger order by place desc limit 1`))
	assert.Equal(t, 3*lanes, queryOne[int](restored, `select count(*) from ledger where step_url = $1`, f.url), "stored steps are restored")
	takeTour(restored)
}

// PREPARE TRANSACTION refuses a transaction that has notified.
func TestTwoPhaseCommitWithNotifyOff(t *testing.T) {
	t.Parallel()
	f := openFixture(t, pgtest.Cluster(t, "max_prepared_transactions=2").URL, pgwork.Options{}).migrated()
	prepare := func(notify string) error {
		_, err := f.pool.Exec(f.ctx, `begin; set local pgwork.notify = `+notify+`; select pgwork.add_job('t'); prepare transaction 'x'`)
		return err
	}
	var refusal *pgconn.PgError
	require.ErrorAs(t, prepare("on"), &refusal)
	assert.Contains(t, refusal.Message, "NOTIFY")
	require.NoError(t, prepare("off"))
	f.exec(`commit prepared 'x'`)
	assert.Equal(t, 1, queryOne[int](f, `select count(*) from pgwork.jobs`))
}
