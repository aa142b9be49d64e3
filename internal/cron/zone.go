package cron

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"time"
)

const offsetLayout = "-07:00:00"

// zones caches locations by name, because time.LoadLocation reads a file on every call.
var zones sync.Map

// ZoneName returns text from which [Parse] gets the same zone on another machine: "UTC" for
// nil, an offset such as "+05:30" for a fixed zone, and otherwise the IANA name.
// It fails for a zone that has no such name, as time.Local may not.
func ZoneName(loc *time.Location) (string, error) {
	if loc == nil {
		return "UTC", nil
	}
	name := loc.String()
	if span := spanAt(time.Unix(0, 0), loc); span.start.IsZero() && span.end.IsZero() {
		if span.offset == 0 {
			return "UTC", nil
		}
		if span.offset.Abs() >= 24*time.Hour {
			return "", fmt.Errorf("time zone %q is a day or more from UTC", name)
		}
		sign, clock := "+", time.Time{}.Add(span.offset.Abs()).Format(time.TimeOnly)
		if span.offset < 0 {
			sign = "-"
		}
		return sign + strings.TrimSuffix(clock, ":00"), nil
	}
	if name == "Local" {
		name, _ = os.Readlink("/etc/localtime") // where it isn't a link, the zone has no name
	}
	if _, inDatabase, ok := strings.Cut(name, "zoneinfo/"); ok {
		name = inDatabase
	}
	if named, err := loadZone(name); err != nil || !sameClock(loc, named) {
		return "", fmt.Errorf("time zone %q has no name that other machines know: use time.LoadLocation with an IANA name, such as Europe/London", loc)
	}
	return name, nil
}

// sameClock compares two zones in winter and summer over the decades around the present.
func sameClock(a, b *time.Location) bool {
	for year := 2000; year < 2050; year++ {
		for _, month := range []time.Month{time.January, time.July} {
			if !time.Date(year, month, 1, 12, 0, 0, 0, a).Equal(time.Date(year, month, 1, 12, 0, 0, 0, b)) {
				return false
			}
		}
	}
	return true
}

func loadZone(name string) (*time.Location, error) {
	if name == "Local" || name == "localtime" {
		return nil, fmt.Errorf("time zone %q differs from machine to machine: use an IANA name", name)
	}
	for _, offset := range []string{name, name + ":00"} {
		if t, err := time.ParseInLocation(offsetLayout, offset, time.UTC); err == nil {
			_, seconds := t.Zone()
			return time.FixedZone(name, seconds), nil
		}
	}
	if loc, ok := zones.Load(name); ok {
		return loc.(*time.Location), nil
	}
	loc, err := time.LoadLocation(name)
	if err != nil {
		return nil, fmt.Errorf("time zone %q is unknown (on a machine with no zone database, import time/tzdata)", name)
	}
	zones.Store(name, loc)
	return loc, nil
}

// zoneSpan is a stretch of time in which a zone keeps one offset from UTC. A zero start or
// end is no bound.
type zoneSpan struct {
	start, end time.Time
	offset     time.Duration
}

func spanAt(t time.Time, loc *time.Location) zoneSpan {
	t = t.In(loc)
	_, seconds := t.Zone()
	start, end := t.ZoneBounds()
	if !end.IsZero() && !end.After(t) {
		// Past a zone's table of changes, ZoneBounds ends every year after 365 days.
		end = end.Add(24 * time.Hour)
	}
	return zoneSpan{start: start.UTC(), end: end.UTC(), offset: time.Duration(seconds) * time.Second}
}

// reaches reports whether the span lasts until t.
func (z zoneSpan) reaches(t time.Time) bool {
	return z.end.IsZero() || t.Before(z.end)
}
