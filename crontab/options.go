package crontab

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"net/url"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pgwork/pgwork"
)

var (
	scheduleID = regexp.MustCompile(`^[_a-zA-Z][-_a-zA-Z0-9]*$`)
	queueName  = regexp.MustCompile(`^[-a-zA-Z0-9_:]+$`)
	timePhrase = regexp.MustCompile(`^(?:[0-9]+[smhdw])+$`)
	phrasePart = regexp.MustCompile(`([0-9]+)(.)`)

	units = map[string]time.Duration{
		"s": time.Second, "m": time.Minute, "h": time.Hour, "d": 24 * time.Hour, "w": 7 * 24 * time.Hour,
	}
)

// withOptions returns s as changed by a line's options, such as "fill=1h&max=3".
func withOptions(s pgwork.Schedule, query string) (pgwork.Schedule, error) {
	// graphile-worker takes a semicolon as text, and ParseQuery refuses it.
	parsed, err := url.ParseQuery(strings.ReplaceAll(query, ";", "%3B"))
	if err != nil {
		return s, fmt.Errorf("options: %w", err)
	}
	options := map[string]string{}
	for _, name := range slices.Sorted(maps.Keys(parsed)) {
		lower, value := strings.ToLower(name), parsed.Get(name)
		if _, seen := options[lower]; seen || len(parsed[name]) > 1 {
			return s, fmt.Errorf("option %q is given twice", name)
		}
		options[lower] = value
		if err := apply(&s, lower, value); err != nil {
			return s, fmt.Errorf("option %q: %w", name+"="+value, err)
		}
	}
	if key := options["jobkey"]; key != "" {
		if strings.EqualFold(options["jobkeymode"], "preserve_run_at") {
			s.Spec = s.Spec.Throttle(key)
		} else {
			s.Spec = s.Spec.Debounce(key)
		}
	}
	return s, nil
}

// apply checks one option and sets it, except for the key and its mode, which act as a pair.
func apply(s *pgwork.Schedule, name, value string) error {
	switch name {
	case "id":
		if !scheduleID.MatchString(value) {
			return errors.New("want a letter or _, then letters, digits, _ and -")
		}
		s.Name = value
	case "fill":
		window, err := parseTimePhrase(strings.ToLower(value))
		if err != nil {
			return err
		}
		s.Backfill = window
	case "max":
		n, err := strconv.ParseInt(value, 10, 16)
		if err != nil || n < 1 {
			return errors.New("want a whole number from 1 to 32767")
		}
		s.Spec = s.Spec.MaxAttempts(int(n))
	case "priority":
		n, err := strconv.ParseInt(value, 10, 16)
		if err != nil {
			return errors.New("want a whole number from -32768 to 32767")
		}
		s.Spec = s.Spec.Priority(int(n))
	case "queue":
		if !queueName.MatchString(value) {
			return errors.New("want letters, digits, _, : and -")
		}
		s.Spec = s.Spec.Lane(value)
	case "jobkey":
		if value == "" {
			return errors.New("the key is empty")
		}
	case "jobkeymode":
		if !strings.EqualFold(value, "replace") && !strings.EqualFold(value, "preserve_run_at") {
			return errors.New("want replace or preserve_run_at")
		}
	default:
		return errors.New("the options are id, fill, max, queue, priority, jobKey and jobKeyMode")
	}
	return nil
}

func parseTimePhrase(phrase string) (time.Duration, error) {
	if !timePhrase.MatchString(phrase) {
		return 0, errors.New("want whole numbers, each followed by s, m, h, d or w, such as 1d12h")
	}
	var total time.Duration
	for _, part := range phrasePart.FindAllStringSubmatch(phrase, -1) {
		count, err := strconv.ParseInt(part[1], 10, 64)
		unit := units[part[2]]
		if err != nil || time.Duration(count) > (math.MaxInt64-total)/unit {
			return 0, errors.New("want at most 292 years")
		}
		total += time.Duration(count) * unit
	}
	return total, nil
}
