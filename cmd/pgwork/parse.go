package main

import (
	"cmp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v3"
)

// decimal keeps a leading zero from meaning octal.
var decimal = cli.IntegerConfig{Base: 10}

// parseIDs returns each id once, in order, and nil for none.
func parseIDs(texts []string) (ids []int64, err error) {
	for _, text := range texts {
		id, err := strconv.ParseInt(text, 10, 64)
		if err != nil || id <= 0 {
			return nil, usagef("%q is not a job's id", text)
		}
		ids = append(ids, id)
	}
	slices.Sort(ids)
	return slices.Compact(ids), nil
}

func parsePairs(texts []string) (map[string]string, error) {
	pairs := map[string]string{}
	for _, text := range texts {
		key, value, found := strings.Cut(text, "=")
		if _, repeated := pairs[key]; !found || repeated {
			return nil, usagef("--meta %q is not KEY=VALUE with a key of its own", text)
		}
		pairs[key] = value
	}
	return pairs, nil
}

// parseTime reads RFC 3339, or a date and perhaps a time in the local zone. "" is the zero time.
func parseTime(text string) (time.Time, error) {
	if text == "" {
		return time.Time{}, nil
	}
	// Zone abbreviations are ambiguous, so one is taken only as this program would print it.
	if t, err := time.ParseInLocation(timestampLayout, text, time.Local); err == nil && timestamp(t) == text {
		return t, nil
	}
	const seconds = "2006-01-02T15:04:05"
	for _, layout := range []string{time.RFC3339, seconds + "Z0700", seconds + "Z07", seconds, "2006-01-02T15:04", time.DateOnly} {
		if t, err := time.ParseInLocation(layout, strings.Replace(strings.ToUpper(text), " ", "T", 1), time.Local); err == nil {
			return t, nil
		}
	}
	return time.Time{}, usagef("%q is not a time such as 2027-01-31, 2027-01-31 09:30 or 2027-01-31T09:30:00Z", text)
}

// parseDuration reads what time.ParseDuration does, or whole days. "" is zero.
func parseDuration(text string) (time.Duration, error) {
	if days, err := strconv.ParseUint(strings.TrimSuffix(text, "d"), 10, 16); err == nil && strings.HasSuffix(text, "d") {
		return time.Duration(days) * 24 * time.Hour, nil
	}
	d, err := time.ParseDuration(cmp.Or(text, "0"))
	if err != nil || d < 0 {
		return 0, usagef("%q is not a duration such as 30s, 1h30m or 7d", text)
	}
	return d, nil
}

func parseTimeOrAge(text string) (time.Time, error) {
	if age, err := parseDuration(text); err == nil && text != "" {
		return time.Now().Add(-age), nil
	}
	t, err := parseTime(text)
	if err != nil {
		err = usagef("%v, nor an age such as 2h or 7d", err)
	}
	return t, err
}
