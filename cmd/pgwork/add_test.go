package main

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

func TestLinesOverrideTheCommandLineOneAtATime(t *testing.T) {
	s := newShell(t)
	got := s.pipe(`{"task":"b","payload":[9007199254740993,"\u0000"],"priority":-1,"max_attempts":2,"meta":{"y":"2"},"lane":"l","group":"g","run_at":"2100-01-02T03:04:05Z"}
{}
{"unique":"k","unique_for":"1d","delay":"1h","after":[1],"after_finished":[2]}
{"unique":"k"}`, "add", "a", `"a default payload, longer than the line's"`, "--priority", "010", "--max-attempts", "5", "--meta", "x=1", "-f", "-")
	require.Equal(t, outcome{0, "Added 3 jobs. 1 line matched the key of an earlier job.\n", ""}, got)

	jobs := s.jobs()
	require.Len(t, jobs, 3)
	j := jobs[0]
	assert.Equal(t, []any{"b", `[9007199254740993,"\u0000"]`, -1, 2, map[string]string{"x": "1", "y": "2"}, "l", "g", "2100-01-02T03:04:05Z"},
		[]any{j.Task, string(j.RawPayload), j.Priority, j.MaxAttempts, j.Meta, j.Lane, j.Group, j.RunAt.UTC().Format(time.RFC3339)})
	j = jobs[1]
	assert.Equal(t, []any{"a", `"a default payload, longer than the line's"`, 10, 5, map[string]string{"x": "1"}, ""},
		[]any{j.Task, string(j.RawPayload), j.Priority, j.MaxAttempts, j.Meta, j.Lane})
	j = jobs[2]
	assert.Equal(t, []any{"k", 2, time.Hour}, []any{j.Key, j.Parents, j.RunAt.Sub(j.CreatedAt)})
}

func TestKeysFromFlags(t *testing.T) {
	s := newShell(t)
	s.ok("add", "a", "1", "--debounce", "k", "--delay", "1h")
	assert.Equal(t, "The key matched job 1.\n", s.ok("add", "a", "2", "--throttle", "k"))
	j := s.jobs()[0]
	assert.Equal(t, []string{"2", "scheduled"}, []string{string(j.RawPayload), string(j.State)})
}

func TestABadLineIsNamedAndNothingIsAdded(t *testing.T) {
	s := newShell(t)
	const good = `{"task":"a"}` + "\n"
	for line, message := range map[string]string{
		`{"task":"a"`:                          "doesn't end on this line",
		`{"task":"a"},`:                        "more follows",
		`[{"task":"a"}]`:                       "not a JSON object",
		`null`:                                 "not a JSON object",
		`{"task":"a",}`:                        "invalid character",
		`{"payload":1}`:                        "no task",
		`{"task":"a","paylod":1}`:              `unknown field "paylod"`,
		`{"task":"a","priority":"1"}`:          `"priority" must be a whole number`,
		`{"task":"a","run_at":"1/2/2030"}`:     "not a time",
		`{"task":"a","max_attempts":0}`:        "MaxAttempts",
		`{"task":"a\u0000"}`:                   "task name",
		"{\"task\":\"caf\xe9\"}":               "not UTF-8",
		`{"task":"a","priority":999999999999}`: "32 bits",
	} {
		got := s.pipe(good+"\n"+line+"\n"+good, "add", "--file", "-")
		assert.Equal(t, exitUsage, got.code, line)
		assert.Regexp(t, `^pgwork: line 3: .*; nothing was added\n$`, got.stderr, line)
		assert.Contains(t, got.stderr, message)
	}
	assert.Contains(t, s.pipe(strings.Repeat(good, batchLines+1)+"x", "add", "--file", "-").stderr, "line 5002")
	assert.Contains(t, s.pipe(good+strings.Repeat("x", maxLineBytes+1), "add", "--file", "-").stderr, "line 2: it is over 32 MiB")
	assert.Empty(t, s.jobs())
}

func TestFilesAsWindowsSavesThem(t *testing.T) {
	s := newShell(t)
	const text = "{\"Task\": \"café\"}\r\n\r\n  \r\n{\"TASK\": \"café\"} "
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(text)
	require.NoError(t, err)
	for _, content := range []string{text, "\ufeff" + text, utf16} {
		path := filepath.Join(t.TempDir(), "jobs.jsonl")
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		assert.Equal(t, "Added 2 jobs.\n", s.ok("add", "--file", path))
	}
	assert.Len(t, s.jobs("--task", "café"), 6)
}

func TestParseTime(t *testing.T) {
	want := time.Date(2030, 1, 2, 3, 4, 0, 0, time.UTC)
	for _, text := range []string{
		"2030-01-02t03:04:00z", "2030-01-02T05:04:00+02:00", "2030-01-02T05:04:00+0200", "2030-01-02 05:04:00.000+02",
		timestamp(want), want.Local().Format("2006-01-02 15:04"),
	} {
		got, err := parseTime(text)
		require.NoError(t, err)
		assert.True(t, want.Equal(got), text)
	}
	_, err := parseTime("2030-01-02 03:04:00 XYZ")
	assert.Error(t, err)
}

func FuzzParseLine(f *testing.F) {
	f.Add([]byte(`{"task":"a","payload":{},"delay":"3d","meta":{"a":"b"},"after":[1],"run_at":""}`))
	f.Add([]byte("{\"\x1b\":1}"))
	f.Fuzz(func(t *testing.T, line []byte) {
		if line = bytes.TrimSpace(line); len(line) == 0 {
			return
		}
		if spec, err := parseLine(line, newJob{}); err != nil {
			assert.False(t, strings.ContainsFunc(describe(err), isTerminalControl))
		} else {
			assert.NotEmpty(t, spec.Task())
		}
	})
}
