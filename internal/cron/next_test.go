package cron

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func parse(t testing.TB, expr, zone string) *Schedule {
	t.Helper()
	s, err := Parse(expr, zone)
	require.NoError(t, err)
	return s
}

func instants(t *testing.T, texts ...string) []time.Time {
	t.Helper()
	var times []time.Time
	for _, text := range texts {
		parsed, err := time.Parse(time.RFC3339, text)
		require.NoError(t, err)
		times = append(times, parsed.UTC())
	}
	return times
}

func TestNext(t *testing.T) {
	t.Parallel()
	const losAngeles = "America/Los_Angeles"
	for _, c := range []struct {
		name, expr, zone string
		times            []string // a start, then the ticks that follow it
	}{
		{"a skipped time runs after the gap", "0 2 * * *", losAngeles,
			[]string{"2025-03-08T02:00:00-08:00", "2025-03-09T03:00:00-07:00", "2025-03-10T02:00:00-07:00"}},
		{"skipped times run as one", "0,30 2,3 * * *", losAngeles,
			[]string{"2025-03-09T00:00:00-08:00", "2025-03-09T03:00:00-07:00", "2025-03-09T03:30:00-07:00"}},
		{"a repeated time runs once", "30 1 * * *", losAngeles,
			[]string{"2025-11-02T00:00:00-07:00", "2025-11-02T01:30:00-07:00", "2025-11-03T01:30:00-08:00"}},
		{"a start in the second pass waits a day", "30 1 * * *", losAngeles,
			[]string{"2025-11-02T01:10:00-08:00", "2025-11-03T01:30:00-08:00"}},
		{"every real hour", "0 * * * *", losAngeles,
			[]string{"2025-11-02T00:00:00-07:00", "2025-11-02T01:00:00-07:00", "2025-11-02T01:00:00-08:00", "2025-11-02T02:00:00-08:00"}},
		{"leap days across a century", "0 0 29 2 *", losAngeles,
			[]string{"2096-02-29T00:00:00-08:00", "2104-02-29T00:00:00-08:00"}},
		{"either day field", "0 0 30 FEB Mon", "",
			[]string{"2025-01-01T00:00:00Z", "2025-02-03T00:00:00Z"}},
		{"seven is Sunday", "0 0 * * 7", "",
			[]string{"2025-01-01T00:00:00Z", "2025-01-05T00:00:00Z"}},
		{"a descriptor", " @Monthly\r\n", "+05:30",
			[]string{"2025-01-31T23:59:59.999+05:30", "2025-02-01T00:00:00+05:30", "2025-03-01T00:00:00+05:30"}},
		{"periods count from the epoch", "@every 7s", losAngeles,
			[]string{"1969-12-31T23:59:52.5Z", "1969-12-31T23:59:53Z", "1970-01-01T00:00:00Z", "1970-01-01T00:00:07Z"}},
		{"a fractional period", "@every\t1.5s", "",
			[]string{"2025-01-01T00:00:00Z", "2025-01-01T00:00:01.5Z", "2025-01-01T00:00:03Z"}},
	} {
		s, times := parse(t, c.expr, c.zone), instants(t, c.times...)
		for i, want := range times[1:] {
			assert.Equal(t, want, s.Next(times[i]), c.name)
		}
	}
}

// oracleZones each have three years of clock changes from the given one.
var oracleZones = []struct {
	name string
	year int
}{
	{"America/Los_Angeles", 2024},
	{"Europe/London", 2039},       // past the table of changes, over the end of a leap year
	{"Australia/Lord_Howe", 2024}, // half an hour
	{"America/Havana", 2024},      // skips and repeats midnight
	{"America/Sao_Paulo", 2017},   // goes back into the day before, then gives up summer time
	{"Pacific/Apia", 2010},        // skips 30 December 2011
}

// reading is what a zone's clock shows at an instant.
type reading struct {
	at                         time.Time
	minute, hour, day, weekday int
	kind                       readingKind
}

type readingKind int

const (
	shown    readingKind = iota
	repeated             // shown before
	skipped              // jumped over at this instant
)

// watchClock reads a zone's clock every half hour for three years.
func watchClock(loc *time.Location, year int) []reading {
	const step = 30 * time.Minute
	var readings []reading
	var highest time.Time
	for at := time.Date(year, 1, 1, 0, 0, 0, 0, time.UTC); at.Year() < year+3; at = at.Add(step) {
		note := func(wall time.Time, kind readingKind) {
			readings = append(readings, reading{at, wall.Minute(), wall.Hour(), wall.Day(), int(wall.Weekday()), kind})
		}
		_, offset := at.In(loc).Zone()
		wall := at.Add(time.Duration(offset) * time.Second)
		if !wall.After(highest) {
			note(wall, repeated)
			continue
		}
		for missed := highest.Add(step); !highest.IsZero() && missed.Before(wall); missed = missed.Add(step) {
			note(missed, skipped)
		}
		note(wall, shown)
		highest = wall
	}
	return readings
}

func TestNextAgreesWithWatchingTheClock(t *testing.T) {
	t.Parallel()
	cases := []struct {
		expr    string
		ignores readingKind
		matches func(r *reading) bool
	}{
		{"0 0 * * *", repeated, func(r *reading) bool { return r.minute == 0 && r.hour == 0 }},
		{"30 23 * * *", repeated, func(r *reading) bool { return r.minute == 30 && r.hour == 23 }},
		{"30 1 * * *", repeated, func(r *reading) bool { return r.minute == 30 && r.hour == 1 }},
		{"0 2 * * *", repeated, func(r *reading) bool { return r.minute == 0 && r.hour == 2 }},
		{"*/30 0-3 * * sun", repeated, func(r *reading) bool { return r.hour <= 3 && r.weekday == 0 }},
		{"0 */2 30 * 0", repeated, func(r *reading) bool {
			return r.minute == 0 && r.hour%2 == 0 && (r.day == 30 || r.weekday == 0)
		}},
		{"0 * * * sat,sun", skipped, func(r *reading) bool { return r.minute == 0 && r.weekday%6 == 0 }},
		{"30 * * * sun", skipped, func(r *reading) bool { return r.minute == 30 && r.weekday == 0 }},
		{"*/30 * 30,31 * *", skipped, func(r *reading) bool { return r.day >= 30 }},
	}
	for _, zone := range oracleZones {
		t.Run(zone.name, func(t *testing.T) {
			t.Parallel()
			readings := watchClock(location(t, zone.name), zone.year)
			for _, c := range cases {
				var ticks []time.Time
				for i := range readings {
					if r := &readings[i]; r.kind != c.ignores && c.matches(r) {
						ticks = append(ticks, r.at)
					}
				}
				ticks = slices.Compact(ticks)
				require.Greater(t, len(ticks), 1000)

				s := parse(t, c.expr, zone.name)
				check := func(after, want time.Time) {
					if got := s.Next(after); !got.Equal(want) {
						t.Fatalf("%q after %v: got %v, want %v", c.expr, after, got, want)
					}
				}
				for i, want := range ticks[1:] {
					check(ticks[i], want)
				}
				for _, r := range readings {
					if i, _ := slices.BinarySearchFunc(ticks, r.at, time.Time.Compare); r.kind != shown && i < len(ticks) {
						check(r.at.Add(-time.Nanosecond), ticks[i])
					}
				}
			}
		})
	}
}

func TestDueAfterThreeMissedTicks(t *testing.T) {
	t.Parallel()
	s := parse(t, "@hourly", "")
	hours := instants(t, "2025-01-01T01:00:00Z", "2025-01-01T02:00:00Z", "2025-01-01T03:00:00Z", "2025-01-01T04:00:00Z")
	now := hours[2].Add(10 * time.Minute)
	for backfill, want := range map[time.Duration][]time.Time{
		math.MinInt64:      hours[2:3],
		0:                  hours[2:3],
		70*time.Minute - 1: hours[2:3],
		70 * time.Minute:   hours[1:3],
		math.MaxInt64:      hours[:3],
	} {
		ticks, next := s.Due(hours[0], now, backfill, 10)
		assert.Equal(t, want, ticks, backfill)
		assert.Equal(t, hours[3], next)
	}

	ticks, next := s.Due(hours[3], hours[3].Add(-1), time.Hour, 10)
	assert.Empty(t, ticks, "just before a tick")
	ticks, _ = s.Due(next, hours[3], 0, 10)
	assert.Equal(t, hours[3:], ticks, "the tick waits for whoever looks next")
}

// Walking through these ticks one by one would outlast the test's timeout.
func TestDueAfterCenturies(t *testing.T) {
	t.Parallel()
	times := instants(t, "1700-01-01T00:00:00Z", "2025-06-01T00:00:00Z")
	first, now := times[0], times[1]
	for expr, period := range map[string]time.Duration{"@every 1s": time.Second, "* * * * *": time.Minute} {
		ticks, next := parse(t, expr, "Europe/London").Due(first, now.Add(period/2), 0, 10)
		assert.Equal(t, []time.Time{now}, ticks)
		assert.Equal(t, now.Add(period), next)
	}
}

func TestDueAgreesWithWalkingTheTicks(t *testing.T) {
	t.Parallel()
	random := rand.New(rand.NewPCG(1, 2))
	within := func(d time.Duration) time.Duration { return time.Duration(random.Int64N(int64(d))) }
	const day = 24 * time.Hour
	for _, expr := range []string{"@every 17m", "*/20 * * * *", "30 1,2 * * *", "* 2 * * sun", "0 0 1 * *"} {
		s := parse(t, expr, "America/Los_Angeles")
		for range 20 {
			first := s.Next(time.Date(2025, 1, 1, 0, 0, 0, 0, time.UTC).Add(within(365 * day)))
			now, backfill := first.Add(within(40*day)), within(40*day)
			var want []time.Time
			tick := first
			for ; !tick.After(now); tick = s.Next(tick) {
				if now.Sub(tick) <= backfill || s.Next(tick).After(now) {
					want = append(want, tick)
				}
			}
			var ticks, page []time.Time
			next := first
			for !next.After(now) {
				page, next = s.Due(next, now, backfill, 100)
				require.LessOrEqual(t, len(page), 100)
				ticks = append(ticks, page...)
			}
			require.Equal(t, want, ticks, expr)
			require.Equal(t, tick, next, expr)
		}
	}
}

func BenchmarkDueAfterYears(b *testing.B) {
	now := time.Date(2025, 6, 1, 0, 0, 0, 0, time.UTC)
	for _, expr := range []string{"@every 1s", "* * * * *"} {
		s := parse(b, expr, "Europe/London")
		b.Run(expr, func(b *testing.B) {
			for b.Loop() {
				s.Due(now.AddDate(-10, 0, 0), now, 0, 1)
			}
		})
	}
}
