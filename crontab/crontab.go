// Package crontab reads graphile-worker's crontab files.
//
// Each line that isn't blank or a # comment has five time fields, read in UTC, a task,
// and optionally options and a one-line JSON5 object as the payload:
//
//	30 4 * * 1 send_digest ?id=weekly&fill=2d&max=10 {onboarding: false}
//
// The options are a URL query:
//
//	id          the schedule's name, unique in the file; the task's name by default
//	fill        the Backfill window, such as 4w3d2h1m30s
//	max         Spec.MaxAttempts
//	queue       Spec.Lane
//	priority    Spec.Priority
//	jobKey      Spec.Debounce
//	jobKeyMode  replace, the default, or preserve_run_at for Spec.Throttle
//
// Every job's payload gains a member _cron, holding the tick as ts and whether it was
// caught up as backfilled.
//
// # Differences from graphile-worker
//
//   - After downtime graphile-worker runs no missed tick that is outside fill, and none at
//     all without it. A [pgwork.Schedule] always runs the latest one.
//   - A job key belongs to its task, so two tasks that use one key don't replace each other.
//   - A date that never comes, such as 30 February, is an error.
//   - Integers keep every digit, and an object's keys are sorted.
//   - Time fields may also use the names, steps and ranges of a [pgwork.Schedule].
//   - In a payload, a key with letters outside ASCII needs quotes, and strings have only
//     JSON's escapes and \'.
package crontab

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf8"

	textunicode "golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/pgwork/pgwork"
)

const maxSize = 1 << 20

var (
	lineBreak = regexp.MustCompile(`\r\n?|\n`)
	taskName  = regexp.MustCompile(`^[_a-zA-Z][_a-zA-Z0-9:/-]*$`)
)

// Parse reads a crontab of at most 1 MiB, in UTF-8 or, after a byte order mark, UTF-16.
// It returns the schedules in the file's order, ready for [pgwork.WorkOptions]. An error
// in the file wraps [pgwork.ErrInvalid] and gives the line and the cause.
func Parse(r io.Reader) ([]pgwork.Schedule, error) {
	data, err := io.ReadAll(io.LimitReader(transform.NewReader(r, textunicode.BOMOverride(transform.Nop)), maxSize+1))
	if err != nil {
		return nil, fmt.Errorf("read crontab: %w", err)
	}
	if len(data) > maxSize {
		return nil, fmt.Errorf("%w: crontab is larger than %d MiB", pgwork.ErrInvalid, maxSize>>20)
	}

	var schedules []pgwork.Schedule
	lineOf := map[string]int{}
	for i, line := range lineBreak.Split(string(data), -1) {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		s, err := parseLine(line)
		if earlier, taken := lineOf[s.Name]; err == nil && taken {
			err = fmt.Errorf("line %d already has the id %q: give one of them its own with ?id=", earlier, s.Name)
		}
		if err != nil {
			return nil, fmt.Errorf("%w: crontab line %d: %w", pgwork.ErrInvalid, i+1, err)
		}
		lineOf[s.Name] = i + 1
		schedules = append(schedules, s)
	}
	return schedules, nil
}

func parseLine(line string) (pgwork.Schedule, error) {
	if !utf8.ValidString(line) || strings.ContainsRune(line, 0) {
		return pgwork.Schedule{}, errors.New("not UTF-8 text: save the file as UTF-8")
	}
	var fields [5]string
	for i := range fields {
		fields[i], line = cutWord(line)
	}
	task, rest := cutWord(line)
	if task == "" {
		return pgwork.Schedule{}, errors.New("want five time fields and then a task")
	}
	expr, err := cronExpression(fields)
	if err != nil {
		return pgwork.Schedule{}, err
	}
	if !taskName.MatchString(task) {
		return pgwork.Schedule{}, fmt.Errorf("want a task after five time fields (a letter or _, then letters, digits and _:/-), found %q", task)
	}
	var query string
	if strings.HasPrefix(rest, "?") {
		query, rest = cutWord(rest[1:])
	}
	payload, err := parsePayload(rest)
	if err != nil {
		return pgwork.Schedule{}, err
	}
	return withOptions(pgwork.Schedule{
		Name:         task,
		Cron:         expr,
		Spec:         pgwork.Task[json.RawMessage]{Name: task}.With(payload),
		StampPayload: true,
	}, query)
}

// cutWord splits text at its first run of white space.
func cutWord(text string) (word, rest string) {
	end := strings.IndexFunc(text, unicode.IsSpace)
	if end < 0 {
		return text, ""
	}
	return text[:end], strings.TrimSpace(text[end:])
}
