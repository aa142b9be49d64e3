package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"log/slog"
	"net/http"
	"net/url"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/creack/pty"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// beTheCommand in the environment makes the test binary run main.
const beTheCommand = "PGWORK_TEST_RUN_MAIN=1"

func TestMain(m *testing.M) {
	if os.Getenv("PGWORK_TEST_RUN_MAIN") != "" {
		main()
	}
	pgtest.Main(m)
}

// shell runs the command against one database.
type shell struct {
	t   *testing.T
	url string
	q   *pgwork.Queue
}

type outcome struct {
	code           int
	stdout, stderr string
}

func emptyShell(t *testing.T) shell {
	t.Parallel()
	dbURL := pgtest.Database(t)
	q, err := pgwork.New(pgtest.Pool(t, dbURL), &pgwork.Options{Logger: slog.New(slog.DiscardHandler)})
	require.NoError(t, err)
	return shell{t, dbURL, q}
}

func newShell(t *testing.T) shell {
	s := emptyShell(t)
	s.ok("migrate")
	return s
}

func (s shell) pipe(stdin string, args ...string) outcome {
	var stdout, stderr strings.Builder
	code := run(s.t.Context(), append([]string{"pgwork", "--database-url", s.url}, args...), strings.NewReader(stdin), &stdout, &stderr)
	return outcome{code, stdout.String(), stderr.String()}
}

func (s shell) ok(args ...string) string {
	s.t.Helper()
	got := s.pipe("", args...)
	require.Zero(s.t, got.code, "%v: %s", args, got.stderr)
	return got.stdout
}

func (s shell) fails(code int, message string, args ...string) outcome {
	s.t.Helper()
	got := s.pipe("", args...)
	assert.Equal(s.t, code, got.code, "%v: %s", args, got.stderr)
	assert.Contains(s.t, got.stderr, message, args)
	return got
}

// process returns the command as a real process, whose environment names no database but by env.
func (s shell) process(env []string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(s.t.Context(), os.Args[0], args...)
	cmd.Env = append(env, beTheCommand)
	return cmd
}

// kill works the task's jobs to death with an error.
func (s shell) kill(task, message string) {
	require.NoError(s.t, s.q.WorkUntilIdle(s.t.Context(), nil, pgwork.Task[json.RawMessage]{Name: task}.Handler(
		func(context.Context, *pgwork.Job[json.RawMessage]) error {
			return pgwork.Permanent(errors.New(message))
		})))
}

func decodeLines[T any](t *testing.T, text string) (items []T) {
	t.Helper()
	for line := range strings.Lines(text) {
		var item T
		require.NoError(t, json.Unmarshal([]byte(line), &item))
		items = append(items, item)
	}
	return items
}

func (s shell) jobs(args ...string) []pgwork.JobInfo {
	s.t.Helper()
	return decodeLines[pgwork.JobInfo](s.t, s.ok(append([]string{"jobs", "--json"}, args...)...))
}

func TestFromNothingToAMendedQueue(t *testing.T) {
	s := emptyShell(t)
	s.fails(exitSchema, `"pgwork migrate"`, "stats")
	assert.Contains(t, s.fails(exitUnhealthy, "problems", "doctor").stdout, `cure: check the database and the schema's name, or run "pgwork migrate"`)
	s.ok("migrate")
	assert.Equal(t, outcome{0, "", "No jobs.\n"}, s.pipe("", "jobs"))

	assert.Equal(t, "Added job 1.\n", s.ok("add", "mail", `{"To": "a@example.com"}`))
	assert.JSONEq(t, `{"id": 2, "existing": false}`, s.ok("add", "resize", "--after", "1", "--json"))
	s.kill("mail", "mailbox full\nsecond line")
	assert.Regexp(t, `^ID +TASK +STATE.*\n1 +mail +dead +1/25 .* mailbox full\n$`, s.ok("jobs", "--state", "Dead,canceled"))
	assert.Regexp(t, `\nmail +0 +0 +0 +0 +0 +1 +0 +- +0 +1 +0\n`, s.ok("stats"))
	assert.Regexp(t, `(?s)"To": "a@example.com".*mailbox full\n +second line\nHolds up +2 resize \(blocked\)`, s.ok("show", "1"))
	assert.Contains(t, s.ok("show", "2"), "It waits for job 1, which is dead")
	assert.Len(t, decodeLines[admin.Detail](t, s.ok("show", "1", "--json"))[0].Children.Items, 1)

	s.fails(exitConflict, "another job waits for it", "delete", "1")
	s.fails(exitNotFound, "job 9", "retry", "1", "9")
	s.fails(exitNotFound, "job 9", "show", "9")
	assert.Equal(t, "Retried 1 job.\n", s.ok("retry", "--error", "MAILBOX"))
	s.fails(exitConflict, "only a dead, canceled or backing-off job", "retry", "1")
	assert.JSONEq(t, `{"changed": 1}`, s.ok("--json", "cancel", "--task", "resize"))
	s.fails(exitUsage, "--yes", "delete", "--since", "1h")
	assert.Equal(t, "Deleted 0 jobs.\n", s.ok("delete", "--before", "7d", "--yes"))
	assert.Equal(t, "Deleted 2 jobs.\n", s.ok("delete", "--since", "1h", "--yes"))
}

func TestPrintedSQLMakesAWorkingQueue(t *testing.T) {
	s := emptyShell(t)
	script := shell{t: t, url: "not a database"}.ok("migrate", "--sql", "--schema", "other")
	_, err := s.q.Pool().Exec(t.Context(), script)
	require.NoError(t, err)
	s.ok("--schema", "other", "add", "mail")
	s.fails(exitSchema, `"pgwork"`, "add", "mail")

	assert.Contains(t, s.ok("migrate", "--sql", "--schema", "other", "--format", "goose"), "-- +goose StatementBegin\n"+script)
	s.fails(exitUsage, "plain or goose", "migrate", "--sql", "--format", "flyway")
	s.fails(exitUsage, "needs --sql", "migrate", "--format", "goose")
}

func TestJobsPagesUpToItsLimit(t *testing.T) {
	s := newShell(t)
	require.Zero(t, s.pipe(strings.Repeat("{}\n", 2100), "add", "a,b", "[7]", "--file", "-").code)
	assert.Contains(t, s.pipe("", "jobs").stderr, "--all")
	assert.Len(t, s.jobs("--task", "a,b"), 100)
	some := s.jobs("--limit", "1500")
	require.Len(t, some, 1500)
	assert.Equal(t, []any{int64(1500), "[7]"}, []any{some[1499].ID, string(some[1499].RawPayload)})
	assert.Len(t, s.jobs("--all"), 2100)
	assert.Equal(t, 2101, strings.Count(s.ok("jobs", "--all"), "\n"))
	assert.Equal(t, "2100\n", s.ok("jobs", "--count"))
	assert.Empty(t, s.pipe("", "jobs", "--limit", "2100").stderr)
}

func TestPausesLimitsAndLists(t *testing.T) {
	s := newShell(t)
	assert.Contains(t, s.pipe("", "pause", "mial").stderr, "check the name")
	assert.Contains(t, s.ok("stats"), "mial (paused)")
	s.ok("resume", "mial")
	assert.Empty(t, s.ok("stats"))

	s.ok("limit", "--task", "mail", "--rate", "10", "--per", "1m")
	s.ok("limit", "--group", "t:*", "--concurrency", "2")
	assert.Regexp(t, `\ngroup +t:\* +2 +- +-\ntask +mail +- +10 per 1m0s +-\n$`, s.ok("limit"))
	s.ok("limit", "--task", "mail", "--remove")
	assert.Equal(t, []admin.Limit{{Scope: "group", Name: "t:*", Concurrency: 2}}, decodeLines[admin.Limit](t, s.ok("limit", "--json")))

	mail := pgwork.Task[struct{}]{Name: "mail"}
	require.NoError(t, s.q.SetSchedule(t.Context(), s.q.Pool(), pgwork.Schedule{Name: "annual", Cron: "@yearly", Spec: mail.With(struct{}{})}))
	assert.Regexp(t, `\nannual +@yearly +UTC +mail .* no live worker\n`, s.ok("schedules"))
	_, err := s.q.Pool().Exec(t.Context(), `update pgwork.schedule set failures = 2, error = 'no such tenant'`)
	require.NoError(t, err)
	assert.Regexp(t, `failed 2 times, next try .*: no such tenant\n`, s.ok("schedules"))
	s.pipe("{}\n{}", "add", "mail", "--lane", "l", "--file", "-")
	var workers, lanes string
	require.NoError(t, s.q.WorkUntilIdle(t.Context(), nil, mail.Handler(func(_ context.Context, job *pgwork.Job[struct{}]) error {
		if job.ID == 1 {
			workers, lanes = s.pipe("", "workers").stdout, s.pipe("", "lanes").stdout
		}
		return nil
	})))
	assert.Regexp(t, `1/10 +job 1, since .* mail\n`, workers)
	assert.Regexp(t, `\nl +1 +1 +mail +running `, lanes)
}

func TestMistakesAreNamedAndChangeNothing(t *testing.T) {
	s := newShell(t)
	s.ok("add", "mail")
	before := s.jobs()
	for message, args := range map[string][]string{
		`did you mean "stats"`:      {"stat"},
		"pgwork jobs --help":        {"jobs", "--nope"},
		"unexpected argument":       {"stats", "mail"},
		`"failed" is not a state`:   {"jobs", "--state", "failed"},
		`"" is not a state`:         {"cancel", "--state", ""},
		"not a job's id":            {"cancel", "mail"},
		"say which jobs":            {"delete", "--yes"},
		"--error is empty":          {"delete", "--yes", "--task", "mail", "--error", ""},
		"KEY=VALUE":                 {"delete", "--yes", "--task", "mail", "--meta", ""},
		"not a time":                {"cancel", "--before", "01/02/2099"},
		"name a task":               {"add"},
		"not JSON":                  {"add", "mail", "{To: 1}"},
		"not a duration":            {"add", "mail", "--delay", "5"},
		"not both":                  {"add", "mail", "--delay", "5s", "--at", "2030-01-01"},
		"only one of":               {"add", "mail", "--unique", "a", "--debounce", "b"},
		"one of --task and --group": {"limit", "--rate", "1"},
		"pgwork pause":              {"limit", "--task", "mail", "--concurrency", "0"},
		"or else --remove":          {"limit", "--task", "mail"},
		"not a loopback":            {"dashboard", "--listen", ":0"},
	} {
		s.fails(exitUsage, message, args...)
	}
	assert.Equal(t, "Deleted 0 jobs.\n", s.ok("delete", "--yes", "--task", "", "--state", "ready"))
	assert.Equal(t, before, s.jobs())
}

func TestJobTextCantSteerATerminal(t *testing.T) {
	s := newShell(t)
	const hostile = "a\x1b[2J\x07\r\t\x7f\u009b\u202e\nz"
	payload := "\"\x7f\u009b\u202e\""
	s.ok("add", hostile, payload, "--group", hostile, "--unique", hostile, "--meta", hostile+"="+hostile)
	s.kill(hostile, hostile)
	s.pipe("{}\n{}", "add", hostile, "--lane", hostile, "--file", "-")
	for _, args := range [][]string{
		{"jobs"}, {"show", "1"}, {"stats"}, {"lanes"}, {"doctor"}, {"pause", hostile}, {hostile}, {"jobs", "--" + hostile},
		{"limit", "--task", hostile, "--rate", "1"}, {"limit"}, {"add", "--file", hostile},
	} {
		for _, format := range []string{"--json=false", "--json"} {
			got := s.pipe("", append([]string{format}, args...)...)
			assert.Contains(t, got.stdout+got.stderr, "[2J", args)
			assert.False(t, strings.ContainsAny(got.stdout+got.stderr, "\x1b\x07\r\t\x7f\u009b\u202e"), "%q: %q", args, got.stdout+got.stderr)
		}
	}
	assert.Equal(t, hostile, s.jobs("1")[0].Task)
	assert.JSONEq(t, payload, string(s.jobs("1")[0].RawPayload))
}

func TestNoPasswordIsPrinted(t *testing.T) {
	s := emptyShell(t)
	proxy := pgtest.NewProxy(t, s.url)
	proxy.Cut()
	u, err := url.Parse(proxy.URL)
	require.NoError(t, err)
	for _, dbURL := range []string{
		"postgres://u:hunter2@" + u.Host + "/db",
		"postgres://u:hunter2@" + u.Host + "/db?sslmode=nope",
		"postgres://u:hunter2%zz@" + u.Host + "/db",
		"postgres://u:a/hunter2@" + u.Host + "/db",
		"postgres://" + u.Host + "/db?password=hunter2&connect_timeout=x",
		"host=" + u.Hostname() + " port=" + u.Port() + " password='a hunter2",
	} {
		for _, got := range []outcome{shell{t: t, url: dbURL}.pipe("", "doctor"), s.pipe("", "stats", dbURL), s.pipe("", dbURL)} {
			assert.NotZero(t, got.code)
			assert.NotContains(t, got.stdout+got.stderr, "hunter2")
		}
		help, err := s.process([]string{"DATABASE_URL=" + dbURL}, "jobs", "--help").CombinedOutput()
		require.NoError(t, err)
		assert.NotContains(t, string(help), "hunter2")
	}
	_, err = newPool(t.Context(), "postgres://u:a@hunter2@"+u.Host+"/db?sslmode=nope")
	assert.NotContains(t, err.Error(), "hunter2")
}

func TestConnectsAsPsqlDoesAndThroughAPooler(t *testing.T) {
	s := newShell(t)
	s.ok("add", "mail")
	c := s.q.Pool().Config().ConnConfig
	u, err := url.Parse(s.url)
	require.NoError(t, err)
	pooled := "DATABASE_URL=" + pgtest.PgBouncer(t, s.url)
	for _, env := range [][]string{
		{"PGHOST=" + c.Host, "PGPORT=" + u.Port(), "PGUSER=" + c.User, "PGPASSWORD=" + c.Password, "PGDATABASE=" + c.Database},
		{"DATABASE_URL=" + s.url, "PGDATABASE=other"}, {pooled}, {pooled},
	} {
		out, err := s.process(env, "jobs", "--count").CombinedOutput()
		require.NoError(t, err, "%s", out)
		assert.Equal(t, "1\n", string(out))
	}
}

// readThrough returns what r gives, up to and including text.
func readThrough(t *testing.T, r io.Reader, text string) string {
	t.Helper()
	var seen []byte
	for b := make([]byte, 1); !strings.HasSuffix(string(seen), text); seen = append(seen, b[0]) {
		_, err := r.Read(b)
		require.NoError(t, err, "waiting for %q after %q", text, seen)
	}
	return string(seen)
}

func TestBulkDeleteAsksOnATerminal(t *testing.T) {
	s := newShell(t)
	s.pipe("{}\n{}", "add", "mail", "--file", "-")
	for _, c := range []struct {
		answer, shown string
		code, left    int
	}{
		{"\n", "nothing was changed", exitFailure, 2},
		{"\x03", "interrupted", exitInterrupted, 2},
		{"y\n", "Deleted 2 jobs.", 0, 0},
	} {
		cmd := s.process([]string{"DATABASE_URL=" + s.url}, "delete", "--task", "mail")
		terminal, err := pty.Start(cmd)
		require.NoError(t, err)
		readThrough(t, terminal, "Delete 2 jobs for good? [y/N] ")
		_, err = terminal.WriteString(c.answer)
		require.NoError(t, err)
		readThrough(t, terminal, c.shown)
		_ = cmd.Wait()
		require.NoError(t, terminal.Close())
		assert.Equal(t, c.code, cmd.ProcessState.ExitCode())
		assert.Len(t, s.jobs(), c.left)
	}
}

func TestCompletion(t *testing.T) {
	t.Parallel()
	s := shell{t: t}
	assert.Contains(t, s.ok("completion", "bash"), "--generate-shell-completion")
	out, err := s.process(nil, "--generate-shell-completion").Output()
	require.NoError(t, err)
	assert.Contains(t, string(out), "doctor")
	out, err = s.process(nil, "jobs", "--sta", "--generate-shell-completion").Output()
	require.NoError(t, err)
	assert.Contains(t, string(out), "--state")
}

func TestDashboardIsBehindItsToken(t *testing.T) {
	s := newShell(t)
	s.ok("add", "mail")
	cmd := s.process([]string{"DATABASE_URL=" + s.url}, "dashboard", "--json", "--read-only", "--listen", "127.0.0.1:0")
	stdout, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	line, err := bufio.NewReader(stdout).ReadString('\n')
	require.NoError(t, err)
	base, token, _ := strings.Cut(decodeLines[map[string]string](t, line)[0]["url"], "?token=")

	status := func(method, path, token string) int {
		req, err := http.NewRequestWithContext(t.Context(), method, base+path, nil)
		require.NoError(t, err)
		req.Header.Set("Authorization", "Bearer "+token)
		resp, err := (&http.Client{Timeout: time.Minute}).Do(req)
		require.NoError(t, err)
		require.NoError(t, resp.Body.Close())
		return resp.StatusCode
	}
	assert.Equal(t, http.StatusUnauthorized, status(http.MethodGet, "", "wrong"))
	assert.Equal(t, http.StatusOK, status(http.MethodGet, "", token))
	assert.Equal(t, http.StatusForbidden, status(http.MethodPost, "jobs", token))
	require.NoError(t, cmd.Process.Signal(os.Interrupt))
	assert.NoError(t, cmd.Wait())
}
