package test

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"log/slog"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// patience bounds every wait, generously enough for a loaded machine.
const patience = 30 * time.Second

func TestMain(m *testing.M) {
	if program := os.Getenv(childVariable); program != "" {
		runChild(program, os.Args[1], os.Args[2:])
	}
	if err := os.Chdir(".."); err != nil {
		panic(err)
	}
	// These tests mostly wait, so more of them than there are cores can run at once.
	if err := flag.Set("test.parallel", "8"); err != nil {
		panic(err)
	}
	pgtest.Main(m)
}

// A fixture is a queue under test. Its own methods fail the test on any error, so they belong on
// the test's goroutine; handlers use the embedded Queue's.
type fixture struct {
	*pgwork.Queue
	t    *testing.T
	ctx  context.Context
	url  string
	pool *pgxpool.Pool
	logs *syncBuffer
}

// newFixture returns a migrated queue in a fresh database.
func newFixture(t *testing.T) *fixture {
	t.Helper()
	return openFixture(t, pgtest.Database(t), pgwork.Options{}).migrated()
}

// openFixture returns a queue at dbURL, without migrating it. What it logs is shown if the test fails.
func openFixture(t *testing.T, dbURL string, opts pgwork.Options, configure ...func(*pgxpool.Config)) *fixture {
	t.Helper()
	f := &fixture{t: t, ctx: t.Context(), url: dbURL, pool: pgtest.Pool(t, dbURL, configure...), logs: newLog(t)}
	opts.Logger = slog.New(slog.NewTextHandler(f.logs, nil))
	var err error
	f.Queue, err = pgwork.New(f.pool, &opts)
	require.NoError(t, err)
	return f
}

func (f *fixture) migrated() *fixture {
	f.t.Helper()
	require.NoError(f.t, f.Migrate(f.ctx))
	return f
}

// proxied returns the same queue as reached through a faulty network, with a log of its own.
func (f *fixture) proxied() (*fixture, *pgtest.Proxy) {
	f.t.Helper()
	proxy := pgtest.NewProxy(f.t, f.url)
	return openFixture(f.t, proxy.URL, pgwork.Options{Schema: f.Schema()}), proxy
}

// add enqueues one job and returns its id.
func (f *fixture) add(job pgwork.Spec) int64 {
	f.t.Helper()
	return f.addIn(f.pool, job)
}

func (f *fixture) addIn(db pgwork.DB, job pgwork.Spec) int64 {
	f.t.Helper()
	receipt, err := f.Enqueue(f.ctx, db, job)
	require.NoError(f.t, err)
	return receipt.ID
}

// addAll enqueues jobs in one call and returns their ids.
func (f *fixture) addAll(jobs ...pgwork.Spec) (ids []int64) {
	f.t.Helper()
	receipts, err := f.EnqueueMany(f.ctx, f.pool, jobs)
	require.NoError(f.t, err)
	for _, receipt := range receipts {
		ids = append(ids, receipt.ID)
	}
	return ids
}

// numbered returns n jobs whose payloads count from 0.
func numbered(task pgwork.Task[int], n int) []pgwork.Spec {
	jobs := make([]pgwork.Spec, n)
	for i := range jobs {
		jobs[i] = task.With(i)
	}
	return jobs
}

func (f *fixture) job(id int64) *pgwork.JobInfo {
	f.t.Helper()
	info, err := f.Get(f.ctx, id)
	require.NoError(f.t, err)
	return info
}

// stateGone is the state of a job that no longer exists, as after a success with no Keep.
const stateGone pgwork.State = "gone"

// awaitState waits until the job is in that state, and returns it.
func (f *fixture) awaitState(id int64, want pgwork.State) *pgwork.JobInfo {
	f.t.Helper()
	var info *pgwork.JobInfo
	reached := becomes(func() bool {
		var err error
		if info, err = f.Get(f.ctx, id); errors.Is(err, pgwork.ErrNotFound) {
			info = &pgwork.JobInfo{ID: id, State: stateGone}
		} else {
			require.NoError(f.t, err)
		}
		return info.State == want
	})
	require.True(f.t, reached, "job %d is %s, not %s; its last error is %q", id, info.State, want, info.LastError)
	return info
}

// awaitSQL waits until a query returns true.
func (f *fixture) awaitSQL(query string, args ...any) {
	f.t.Helper()
	eventually(f.t, query, func() bool { return queryOne[bool](f, query, args...) })
}

func (f *fixture) exec(statement string, args ...any) {
	f.t.Helper()
	_, err := f.pool.Exec(f.ctx, statement, args...)
	require.NoError(f.t, err)
}

func queryOne[T any](f *fixture, query string, args ...any) (value T) {
	f.t.Helper()
	require.NoError(f.t, f.pool.QueryRow(f.ctx, query, args...).Scan(&value))
	return value
}

// begin opens a transaction on a connection of its own, which closes when the test ends.
func (f *fixture) begin() pgx.Tx {
	f.t.Helper()
	conn, err := pgx.ConnectConfig(f.ctx, f.pool.Config().ConnConfig)
	require.NoError(f.t, err)
	f.t.Cleanup(func() { _ = conn.Close(context.Background()) })
	tx, err := conn.Begin(f.ctx)
	require.NoError(f.t, err)
	return tx
}

// drain works until nothing can run now.
func (f *fixture) drain(opts pgwork.WorkOptions, handlers ...pgwork.Handler) {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.ctx, 2*patience)
	defer cancel()
	require.NoError(f.t, f.WorkUntilIdle(ctx, &opts, handlers...))
	require.NoError(f.t, ctx.Err(), "the worker never fell idle")
}

// A testWorker is a call of Work in the background.
type testWorker struct {
	t *testing.T
	// cancel ends Work's context, and doesn't wait.
	cancel   context.CancelFunc
	returned chan struct{}
	err      error
	awaited  bool
	status   atomic.Pointer[pgwork.Status]
}

// start runs a worker, by default with a short shutdown grace. One that the test doesn't stop or wait
// for is stopped when the test ends, and must return nil.
func (f *fixture) start(opts pgwork.WorkOptions, handlers ...pgwork.Handler) *testWorker {
	ctx, cancel := context.WithCancel(f.ctx)
	w := &testWorker{t: f.t, cancel: cancel, returned: make(chan struct{})}
	w.status.Store(&pgwork.Status{})
	opts.ShutdownGrace = cmp.Or(opts.ShutdownGrace, 100*time.Millisecond)
	onStatus := opts.OnStatus
	opts.OnStatus = func(s pgwork.Status) {
		if w.status.Store(&s); onStatus != nil {
			onStatus(s)
		}
	}
	go func() {
		defer close(w.returned)
		w.err = f.Work(ctx, &opts, handlers...)
	}()
	f.t.Cleanup(func() {
		if !w.awaited {
			w.stop()
		}
	})
	return w
}

// wait returns what Work returns.
func (w *testWorker) wait() error {
	w.t.Helper()
	w.awaited = true
	receive(w.t, w.returned)
	return w.err
}

func (w *testWorker) stop() {
	w.t.Helper()
	w.cancel()
	require.NoError(w.t, w.wait())
}

func (w *testWorker) awaitStatus(what string, holds func(pgwork.Status) bool) {
	w.t.Helper()
	eventually(w.t, "the worker is "+what, func() bool { return holds(*w.status.Load()) })
}

func (w *testWorker) listening() *testWorker {
	w.t.Helper()
	w.awaitStatus("listening", func(s pgwork.Status) bool { return s.Listening })
	return w
}

// A heldRun is a call of a handler from [holding], which returns when the test says so.
type heldRun[T any] struct {
	*pgwork.Job[T]
	ctx    context.Context
	result chan error
}

// finish makes the handler return err.
func (r *heldRun[T]) finish(err error) { r.result <- err }

// holding returns a handler that hands each run to the test. It returns once the test calls finish,
// or ends; the end of the run's own context doesn't move it.
func holding[T any](t *testing.T, task pgwork.Task[T]) (pgwork.Handler, <-chan *heldRun[T]) {
	runs := make(chan *heldRun[T], 1024)
	return task.Handler(func(ctx context.Context, job *pgwork.Job[T]) error {
		run := &heldRun[T]{job, ctx, make(chan error, 1)}
		runs <- run
		select {
		case err := <-run.result:
			return err
		case <-t.Context().Done():
			return nil
		}
	}), runs
}

// recording returns a handler that succeeds, and sends each job that it ran.
func recording[T any](task pgwork.Task[T]) (pgwork.Handler, <-chan *pgwork.Job[T]) {
	ran := make(chan *pgwork.Job[T], 1<<14)
	return task.Handler(func(_ context.Context, job *pgwork.Job[T]) error {
		ran <- job
		return nil
	}), ran
}

func noBackoff(int) time.Duration { return 0 }

func receive[T any](t *testing.T, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(patience):
		require.FailNow(t, "nothing arrived", "waited %s for a %T", patience, value)
	}
	return value
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	require.True(t, becomes(holds), "never true: %s", what)
}

func becomes(holds func() bool) bool {
	deadline := time.Now().Add(patience)
	for pause := time.Millisecond; !holds(); pause = min(2*pause, 40*time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
		time.Sleep(pause)
	}
	return true
}

type syncBuffer struct {
	mu   sync.Mutex
	text bytes.Buffer
}

// newLog returns a buffer whose start is shown if the test fails.
func newLog(t *testing.T) *syncBuffer {
	log := &syncBuffer{}
	t.Cleanup(func() {
		if t.Failed() && log.String() != "" {
			t.Logf("logged:\n%.4000s", log)
		}
	})
	return log
}

func (b *syncBuffer) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *syncBuffer) String() string {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.String()
}

const childVariable = "PGWORK_TEST_CHILD"

// A childProgram runs in a copy of the test binary, and reports by printing lines.
type childProgram func(ctx context.Context, q *pgwork.Queue, args []string) error

var childPrograms = map[string]childProgram{}

// registerChild, called from a package-level var, returns the name to give to [fixture.spawn].
func registerChild(name string, program childProgram) string {
	childPrograms[name] = program
	return name
}

func runChild(name, dbURL string, args []string) {
	go func() { // a child never outlives its parent
		_, _ = io.Copy(io.Discard, os.Stdin)
		os.Exit(1)
	}()
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, dbURL)
	if err != nil {
		panic(err)
	}
	q, err := pgwork.New(pool, nil)
	if err == nil {
		err = childPrograms[name](ctx, q, args)
	}
	if err != nil {
		panic(err)
	}
	os.Exit(0)
}

type childProcess struct {
	t   *testing.T
	cmd *exec.Cmd
	// lines is what the child prints.
	lines <-chan string
	// exited closes once the child has ended and lines holds all that it printed.
	exited <-chan struct{}
}

// spawn starts a registered program on the fixture's database. It is killed when the test ends.
func (f *fixture) spawn(program string, args ...string) *childProcess {
	f.t.Helper()
	self, err := os.Executable()
	require.NoError(f.t, err)
	cmd := exec.Command(self, append([]string{f.url}, args...)...)
	cmd.Env = append(os.Environ(), childVariable+"="+program, "GORACE=atexit_sleep_ms=0 halt_on_error=1")
	cmd.Stderr = f.logs
	_, err = cmd.StdinPipe()
	require.NoError(f.t, err)
	stdout, err := cmd.StdoutPipe()
	require.NoError(f.t, err)
	require.NoError(f.t, cmd.Start())

	lines, exited := make(chan string, 1<<16), make(chan struct{})
	go func() {
		defer close(exited)
		for scanner := bufio.NewScanner(stdout); scanner.Scan(); {
			lines <- scanner.Text()
		}
		if err := cmd.Wait(); err != nil {
			fmt.Fprintf(f.logs, "child %s: %v\n", program, err)
		}
	}()
	child := &childProcess{f.t, cmd, lines, exited}
	f.t.Cleanup(child.kill)
	return child
}

// line returns the next line that the child prints.
func (c *childProcess) line() string {
	c.t.Helper()
	return receive(c.t, c.lines)
}

func (c *childProcess) signal(sig syscall.Signal) {
	c.t.Helper()
	require.NoError(c.t, c.cmd.Process.Signal(sig))
}

// kill sends SIGKILL and waits for the end.
func (c *childProcess) kill() {
	_ = c.cmd.Process.Kill() // it may have ended already
	<-c.exited
}
