// Package cron says when a schedule fires. It never reads the clock.
package cron

import (
	"errors"
	"fmt"
	"strings"
	"time"

	gocron "github.com/netresearch/go-cron"
)

// Schedule is a parsed expression in a time zone. It is safe for concurrent use.
type Schedule struct {
	every time.Duration   // the period of @every; when set, the other fields are unused
	wall  gocron.Schedule // matches clock readings, which are written as times in UTC
	zone  *time.Location
	// everyHour makes the schedule follow elapsed time through a clock change.
	everyHour bool
}

const (
	allHours = 1<<24 - 1
	// searchYears spans the longest wait for a date: 29 February, from 2096 to 2104.
	searchYears = 9
)

var (
	parser = gocron.MustNewParser(gocron.Minute | gocron.Hour | gocron.Dom | gocron.Month | gocron.Dow |
		gocron.Descriptor | gocron.DowOrDom).WithMaxSearchYears(searchYears)
	fieldNames = [...]string{"minute", "hour", "day of month", "month", "day of week"}
)

// Parse reads five fields, a descriptor such as @daily, or "@every" and a duration of at
// least a second. When both day fields are restricted, a day that matches either one
// fires. The zone is a result of [ZoneName]; empty means UTC.
func Parse(expr, zone string) (*Schedule, error) {
	if len(expr) > gocron.MaxSpecLength {
		return nil, fmt.Errorf("cron expression is longer than %d bytes", gocron.MaxSpecLength)
	}
	loc, err := loadZone(zone)
	if err != nil {
		return nil, err
	}
	s, err := parseFields(strings.Fields(strings.ToLower(expr)))
	if err != nil {
		return nil, fmt.Errorf("cron expression %q: %w", expr, err)
	}
	s.zone = loc
	return s, nil
}

func parseFields(fields []string) (*Schedule, error) {
	switch {
	case len(fields) == 0:
		return nil, errors.New("it is empty")
	case strings.HasPrefix(fields[0], "tz="), strings.HasPrefix(fields[0], "cron_tz="):
		return nil, errors.New("give the time zone as the schedule's Location, not as a prefix")
	case fields[0] == "@every":
		return parseEvery(strings.Join(fields[1:], " "))
	case !strings.HasPrefix(fields[0], "@"):
		if err := checkFields(fields); err != nil {
			return nil, err
		}
	}
	parsed, err := parser.Parse(strings.Join(fields, " "))
	spec, ok := parsed.(*gocron.SpecSchedule)
	if err != nil || !ok {
		return nil, errors.New("want @yearly, @monthly, @weekly, @daily, @hourly or @every and a duration")
	}
	spec.Location = time.UTC
	if spec.Next(time.Unix(0, 0)).IsZero() {
		return nil, errors.New("it never fires: no month that it names has that day of month")
	}
	return &Schedule{wall: spec, everyHour: spec.Hour&allHours == allHours}, nil
}

func parseEvery(text string) (*Schedule, error) {
	period, err := time.ParseDuration(text)
	switch {
	case err != nil:
		return nil, fmt.Errorf("@every needs a duration such as 10s or 1h30m, not %q", text)
	case period < time.Second:
		return nil, errors.New("@every needs a period of at least 1s")
	case period%time.Millisecond != 0:
		return nil, errors.New("@every needs a period of whole milliseconds")
	}
	return &Schedule{every: period}, nil
}

// checkFields tries each list item alone, because the parser's errors don't name the field.
func checkFields(fields []string) error {
	if len(fields) != len(fieldNames) {
		return fmt.Errorf("want 5 fields (%s), found %d", strings.Join(fieldNames[:], ", "), len(fields))
	}
	for i, field := range fields {
		for item := range strings.SplitSeq(field, ",") {
			if err := checkItem(i, item); err != nil {
				return fmt.Errorf("%s field: %w", fieldNames[i], err)
			}
		}
	}
	return nil
}

// checkItem also refuses what the parser would silently misread: "1,,2", "*-5" and "70-5".
func checkItem(field int, item string) error {
	start, _, isRange := strings.Cut(item, "-")
	if start == "" || isRange && strings.ContainsAny(start, "*?") {
		return fmt.Errorf("%q is not a value, a range or a step", item)
	}
	for _, part := range []string{item, start} {
		alone := []string{"*", "*", "*", "*", "*"}
		alone[field] = part
		if _, err := parser.Parse(strings.Join(alone, " ")); err != nil {
			if !strings.ContainsAny(part, "#lw") {
				return err
			}
			// For these the parser's advice is to set options that a user can't reach.
			return fmt.Errorf("%q is not valid here (L, W and # are not supported)", item)
		}
	}
	return nil
}
