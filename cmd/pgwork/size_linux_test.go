package main

import (
	"fmt"
	"io"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/internal/pgtest"
)

const (
	memoryCap    = 512 << 20
	payloadLimit = 16 << 20
)

// cappedShell runs the command as a process whose data the kernel limits.
type cappedShell struct {
	shell
	program string
	bytes   int
}

// newCappedShell builds the command, since a test binary under the race detector fits no cap.
func newCappedShell(t *testing.T) cappedShell {
	s := cappedShell{newShell(t), filepath.Join(t.TempDir(), "pgwork"), memoryCap}
	out, err := exec.CommandContext(t.Context(), "go", "build", "-buildvcs=false", "-ldflags=-s", "-o", s.program, ".").CombinedOutput()
	require.NoError(t, err, "%s", out)
	return s
}

func (s cappedShell) add(stdin io.Reader, args ...string) outcome {
	var stdout, stderr strings.Builder
	cmd := exec.CommandContext(s.t.Context(), "prlimit", append([]string{fmt.Sprint("--data=", s.bytes), s.program, "add"}, args...)...)
	cmd.Env = []string{"DATABASE_URL=" + s.url, "GOMAXPROCS=2"} // each thread's stack counts against the cap
	cmd.Stdin, cmd.Stdout, cmd.Stderr = stdin, &stdout, &stderr
	require.NoError(s.t, cmd.Start())
	_ = cmd.Wait() // the exit code tells
	return outcome{cmd.ProcessState.ExitCode(), stdout.String(), stderr.String()}
}

// addLine sends a good line first, which a refusal must take back.
func (s cappedShell) addLine(line io.Reader) outcome {
	return s.add(io.MultiReader(strings.NewReader("{}\n"), line), "t", "--file", "-")
}

func (s cappedShell) count() string { return s.ok("jobs", "--count") }

func (s cappedShell) refuses(cause string, add func() outcome) {
	s.t.Helper()
	before := s.count()
	got := add()
	message := shorten(got.stderr, 500)
	assert.Equal(s.t, exitUsage, got.code, "%s: %s", cause, message)
	assert.Contains(s.t, message, cause)
	assert.True(s.t, message == got.stderr, "%s: the message repeats the input", cause)
	assert.Equal(s.t, before, s.count(), cause)
}

func (s cappedShell) accepts(what string, got outcome) {
	s.t.Helper()
	assert.Zero(s.t, got.code, "%s: %.500s", what, got.stderr)
}

// endless reads as one byte for ever.
type endless byte

func (e endless) Read(p []byte) (int, error) {
	for i := range p {
		p[i] = byte(e)
	}
	return len(p), nil
}

func letters(n int) string { return strings.Repeat("x", n) }

func TestLimitsFromTheCommandLineUnderAMemoryCap(t *testing.T) {
	s := newCappedShell(t)
	line := func(format string, a ...any) func() outcome {
		return func() outcome { return s.addLine(strings.NewReader(fmt.Sprintf(format, a...))) }
	}

	for _, c := range []struct {
		args, line, cause string // a %s stands for the letters
		limit             int
	}{
		{`%s`, `{"task":"%s"}`, "the task name is 513 bytes long", 512},
		{`t --lane %s`, `{"lane":"%s"}`, "the lane is 513 bytes long", 512},
		{`t --group %s`, `{"group":"%s"}`, "the group is 513 bytes long", 512},
		{`t --unique %s`, `{"unique":"%s"}`, "the key is 513 bytes long", 512},
		{`t --debounce %s`, `{"debounce":"%s"}`, "the key is 513 bytes long", 512},
		{`t --throttle %s`, `{"throttle":"%s"}`, "the key is 513 bytes long", 512},
		{`t --meta %s=v`, `{"meta":{"%s":"v"}}`, "the metadata key is 513 bytes long", 512},
		{`t --meta k=%s`, `{"meta":{"k":"%s"}}`, "the metadata is 65537 bytes long", 64<<10 - 1},
	} {
		args := func(n int) outcome { return s.add(nil, strings.Fields(fmt.Sprintf(c.args, letters(n)))...) }
		s.accepts(c.args, args(c.limit))
		s.refuses(c.cause, func() outcome { return args(c.limit + 1) })
		s.accepts(c.line, line(c.line, letters(c.limit))())
		s.refuses(c.cause, line(c.line, letters(c.limit+1)))
	}

	// Linux takes no argument over 128 KiB, so only a line can reach the payload's limit.
	s.accepts("the longest argument", s.add(nil, "t", strconv.Quote(letters(128<<10-3))))
	largest := line(`{"task":"largest","payload":"%s"}`, letters(payloadLimit-2))
	s.accepts("the largest payload", largest())
	var stored int
	require.NoError(t, s.q.Pool().QueryRow(t.Context(), `select octet_length(payload::text) from pgwork.jobs where task = 'largest'`).Scan(&stored))
	assert.Equal(t, payloadLimit, stored)
	s.refuses("the payload is 16777217 bytes long", line(`{"payload":"%s"}`, letters(payloadLimit-1)))
	// The command lets this one through to Enqueue, whose escape for U+2028 adds three bytes.
	s.refuses("invalid argument: the payload is 16777217", line("{\"payload\":\"\u2028%s\"}", letters(payloadLimit-7)))
	s.refuses("line 2: it is over 32 MiB", func() outcome { return s.addLine(endless('x')) })

	// These fit a line, and would take many times their size once decoded.
	const most = maxLineBytes - 100
	s.refuses("the limit is 16 MiB", line(`{"payload":"%s"}`, strings.Repeat("<", payloadLimit-2)))
	s.refuses("parents, and the limit is 1000000", line(`{"after":[%s1]}`, strings.Repeat("1,", most/4)))
	s.refuses("over 1 MiB", line(`{"run_at":"%s"}`, letters(most)))
	s.refuses("unknown field", line(`{"%s":1}`, letters(500_000)))
	var meta strings.Builder
	for i := range 80_000 {
		fmt.Fprintf(&meta, `"%d":"",`, i)
	}
	s.refuses("the metadata is", line(`{"meta":{%s"k":""}}`, meta.String()))

	s.bytes = 4 * payloadLimit
	assert.NotZero(t, largest().code, "the cap is in force")
}

func TestLimitsFromSQLUnderAMemoryCap(t *testing.T) {
	t.Parallel()
	s := shell{t: t, url: pgtest.Cluster(t).URL}
	s.ok("migrate")
	conn, err := pgx.Connect(t.Context(), s.url)
	require.NoError(t, err)
	defer conn.Close(t.Context())
	run := func(sql string, args ...any) error {
		_, err := conn.Exec(t.Context(), sql, args...)
		return err
	}
	// The server may run as another user, so its backend sets its own cap.
	require.NoError(t, run(fmt.Sprintf(`copy (select where false) to program 'prlimit --pid %d --data=%d'`, conn.PgConn().PID(), memoryCap)))
	require.ErrorContains(t, run(`select length(repeat('x', $1))`, memoryCap), "out of memory", "the cap is in force")

	const withPayload = `select pgwork.add_job('t', to_json(repeat('x', $1 - 2)))`
	assert.NoError(t, run(withPayload, payloadLimit))
	assert.ErrorContains(t, run(withPayload, payloadLimit+1), "16_mib")
	const withKey = `select pgwork.add_job('t', job_key => repeat('x', $1))`
	assert.NoError(t, run(withKey, 512))
	assert.ErrorContains(t, run(withKey, 513), "512_bytes")
	assert.Equal(t, "2\n", s.ok("jobs", "--count"))
}
