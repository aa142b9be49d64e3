package crontab_test

import (
	"encoding/json"
	"io"
	"os"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/crontab"
	"github.com/pgwork/pgwork/internal/cron"
)

func spec(task, payload string) pgwork.Spec {
	return pgwork.Task[json.RawMessage]{Name: task}.With(json.RawMessage(payload))
}

func parseOne(t *testing.T, line string) pgwork.Schedule {
	t.Helper()
	schedules, err := crontab.Parse(strings.NewReader(line))
	require.NoError(t, err, line)
	require.Len(t, schedules, 1, line)
	return schedules[0]
}

func sample(t testing.TB) string {
	t.Helper()
	data, err := os.ReadFile("testdata/crontab")
	require.NoError(t, err)
	return string(data)
}

func TestAFileReadsAlikeHoweverItWasSaved(t *testing.T) {
	t.Parallel()
	want := []pgwork.Schedule{
		{Name: "weekly", Cron: "30 4 * * 1", Backfill: 48 * time.Hour, StampPayload: true,
			Spec: spec("send_digest", `{"greeting":"Grüße","onboarding":false}`).MaxAttempts(10)},
		{Name: "monthly", Cron: "0 6 1 * *", StampPayload: true,
			Spec: spec("send_digest", `{}`).Lane("mail:bulk").Priority(-5)},
		{Name: "sync/accounts", Cron: "*/15 * * * *", StampPayload: true,
			Spec: spec("sync/accounts", `{"account":9007199254740993}`).Throttle("sync")},
		{Name: "rollup", Cron: "0 */4 * * *", StampPayload: true, Spec: spec("rollup", `{}`)},
	}
	clean := sample(t)
	utf16, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	for name, text := range map[string]string{
		"clean":            clean,
		"CRLF":             strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":               strings.ReplaceAll(clean, "\n", "\r"),
		"BOM":              "\ufeff" + clean,
		"UTF-16":           utf16,
		"tabs":             strings.ReplaceAll(clean, " ", "\t \t"),
		"padding":          strings.ReplaceAll(clean, "\n", " \n\t\n  "),
		"no final newline": strings.TrimSpace(clean),
		"Latin-1 comment":  "# caf\xe9\n" + clean,
		"letter case":      strings.NewReplacer("jobKey", "JOBKEY", "preserve", "Preserve", "fill=2d", "Fill=2D").Replace(clean),
	} {
		got, err := crontab.Parse(strings.NewReader(text))
		require.NoError(t, err, name)
		assert.Equal(t, want, got, name)
	}
}

func TestAFileOfCommentsHasNoSchedules(t *testing.T) {
	t.Parallel()
	for _, text := range []string{"", "\ufeff", "\n# * * * * * off\n"} {
		schedules, err := crontab.Parse(strings.NewReader(text))
		require.NoError(t, err)
		assert.Empty(t, schedules)
	}
}

func TestTimeFieldsKeepTheirMeaning(t *testing.T) {
	t.Parallel()
	for fields, want := range map[string]string{
		"0 0 13 * 5":               "0 0 13 * 5",
		"0 0 */2 * 1":              "0 0 */2 * 1",
		"0 0 1-31 * 1":             "0 0 * * 1",
		"0 0 1 * 0-6":              "0 0 1 * *",
		"0 0 1 * 1-5,6,7":          "0 0 1 * *",
		"*/60 */24 */31 */12 */99": "0 0 1 1 0",
		"5,*/90 */23 * * *":        "5,0 */23 * * *",
		"0 9 * Jan MON-FRI":        "0 9 * Jan MON-FRI",
	} {
		assert.Equal(t, want, parseOne(t, fields+" task").Cron)
	}
}

func TestOptions(t *testing.T) {
	t.Parallel()
	plain := spec("task", `{}`)
	for query, want := range map[string]pgwork.Spec{
		"jobKey=k":                    plain.Debounce("k"),
		"jobKeyMode=replace&jobKey=k": plain.Debounce("k"),
		"jobKey=a+b%26c;d":            plain.Debounce("a b&c;d"),
		"jobKeyMode=preserve_run_at":  plain,
	} {
		assert.Equal(t, want, parseOne(t, "* * * * * task ?"+query).Spec, query)
	}
	assert.Equal(t, (31*24+2)*time.Hour+90*time.Second, parseOne(t, "* * * * * task ?fill=4w3d2h1m30s").Backfill)
}

func TestPayloadsBecomeJSON(t *testing.T) {
	t.Parallel()
	for payload, want := range map[string]string{
		`{a: 'it\'s  #1 ?x', "b": [null, true,], /* c */ }`:           `{"a":"it's  #1 ?x","b":[null,true]}`,
		`{a: [{b: -123456789012345678901234567890}]}`:                 `{"a":[{"b":-123456789012345678901234567890}]}`,
		`{a: [0xFFFFFFFFFFFFFFFF, -0x10, +1, .5, 5., 1.0, 1e3, 0.1]}`: `{"a":[18446744073709551615,-16,1,0.5,5,1,1000,0.1]}`,
		`{a: NaN, b: [Infinity, -Infinity, 1e999], c: -Infinity}`:     `{"a":null,"b":[null,null,null],"c":null}`,
		`{a: "\u0000\ud83d\ude00"}`:                                   `{"a":"\u0000😀"}`,
		`{_cron: 1, a: 1, a: 2}`:                                      `{"a":2}`,
	} {
		assert.Equal(t, spec("task", want), parseOne(t, "* * * * * task "+payload).Spec, payload)
	}
}

var badLines = map[string]string{
	"* * * * task":                             "five time fields",
	"@daily task":                              "five time fields",
	"0 * * * * * task":                         `found "*"`,
	"* * * * task ?max=1":                      "day of week field",
	"*/0 * * * * task":                         "minute field",
	"0 24 * * * task":                          "hour field",
	"0 0 30 2 * task":                          "never fires",
	"0 0 30 2 0-6 task":                        "never fires",
	"* * * * * task?max=1":                     "want a task",
	"* * * * * first":                          `line 2 already has the id "first"`,
	"* * * * * task ?id=first":                 `line 2 already has the id "first"`,
	"* * * * * task ?id=1st":                   `"id=1st": want a letter`,
	"* * * * * task ?fill=1.5h":                "such as 1d12h",
	"* * * * * task ?fill=9999w9999w":          "292 years",
	"* * * * * task ?max=0":                    "from 1 to",
	"* * * * * task ?priority=high":            "whole number",
	"* * * * * task ?queue=":                   "want letters",
	"* * * * * task ?jobKey=":                  "empty",
	"* * * * * task ?jobKey=100%":              "escape",
	"* * * * * task ?jobKeyMode=dedupe":        "replace or preserve_run_at",
	"* * * * * task ?max=1&max=2":              "twice",
	"* * * * * task ?max=1&MAX=2":              "twice",
	"* * * * * task ?retries=1":                "the options are",
	"* * * * * task [1]":                       "{payload}",
	"* * * * * task # note":                    "{payload}",
	"* * * * * task {a: 1":                     "on one line",
	"* * * * * task {a: 1} ?max=1":             "on one line",
	"* * * * * task {a: -..5}":                 "payload",
	"* * * * * task {a: 'caf\xe9'}":            "UTF-8",
	"*\x00 \x00*\x00 \x00*\x00 \x00*\x00 \x00": "UTF-8",
}

func TestAnErrorGivesTheLineAndTheCause(t *testing.T) {
	t.Parallel()
	for line, cause := range badLines {
		schedules, err := crontab.Parse(strings.NewReader("# jobs\r\n* * * * * first\r\n\r\n" + line))
		assert.Nil(t, schedules, line)
		assert.ErrorIs(t, err, pgwork.ErrInvalid, line)
		assert.ErrorContains(t, err, "crontab line 4: ", line)
		assert.ErrorContains(t, err, cause, line)
	}
}

func TestLimits(t *testing.T) {
	t.Parallel()
	full := "* * * * * task\n#"
	full += strings.Repeat("x", 1<<20-len(full))
	assert.Equal(t, "task", parseOne(t, full).Name)
	_, err := crontab.Parse(strings.NewReader(full + "x"))
	assert.ErrorContains(t, err, "larger than 1 MiB")

	_, err = crontab.Parse(strings.NewReader("* * * * * task {a:" + strings.Repeat("[", 10001) + strings.Repeat("]", 10001) + "}"))
	assert.ErrorContains(t, err, "nested too deeply")
}

func TestAFailedReadIsNotAShortFile(t *testing.T) {
	t.Parallel()
	_, err := crontab.Parse(io.MultiReader(strings.NewReader(sample(t)), iotest.ErrReader(io.ErrClosedPipe)))
	assert.ErrorIs(t, err, io.ErrClosedPipe)
}

func FuzzParse(f *testing.F) {
	f.Add(sample(f))
	f.Add(`* * * * * t {a: [0x1F, +.5e3, NaN, 'x\u00e9', {b: null,}], /* c */ "d": -Infinity} // e`)
	for line := range badLines {
		f.Add(line)
	}
	f.Fuzz(func(t *testing.T, text string) {
		schedules, err := crontab.Parse(strings.NewReader(text))
		if err != nil {
			require.ErrorIs(t, err, pgwork.ErrInvalid)
			return
		}
		names := map[string]bool{"": true}
		for _, s := range schedules {
			require.False(t, names[s.Name])
			names[s.Name] = true
			require.GreaterOrEqual(t, s.Backfill, time.Duration(0))
			_, err := cron.Parse(s.Cron, "UTC")
			require.NoError(t, err)
		}
	})
}
