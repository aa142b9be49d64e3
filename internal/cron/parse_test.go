package cron

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var badExpressions = map[string]string{
	"":                         "empty",
	" \t":                      "empty",
	"TZ=UTC":                   "Location",
	"CRON_TZ=UTC 0 0 * * *":    "Location",
	"* * * *":                  "found 4",
	"0 * * * * *":              "found 6",
	"*/0 * * * *":              "minute field: step",
	"60 * * * *":               "minute field",
	"1,70-5 * * * *":           "minute field",
	"*-5 * * * *":              "minute field",
	", * * * *":                "minute field",
	"0 24 * * *":               "hour field",
	"0 1,,2 * * *":             "hour field",
	"0 0 0 * *":                "day of month field",
	"0 0 L * *":                "not supported",
	"0 0 * 13 *":               " month field",
	"0 0 * * 8":                "day of week field",
	"0 0 * * fri#2":            "not supported",
	"0 0 30 2 *":               "never fires",
	"0 0 31 apr,jun *":         "never fires",
	"@reboot":                  "want @yearly",
	"@manual":                  "want @yearly",
	"@daily 5":                 "want @yearly",
	"@every":                   "needs a duration",
	"@every 1d":                "needs a duration",
	"@every 999ms":             "at least 1s",
	"@every -5s":               "at least 1s",
	"@every 1s1ns":             "whole milliseconds",
	strings.Repeat("1,", 1000): "longer than",
}

func TestParseNamesTheCause(t *testing.T) {
	t.Parallel()
	for expr, cause := range badExpressions {
		_, err := Parse(expr, "UTC")
		assert.ErrorContains(t, err, cause, "%q", expr)
	}
	for _, zone := range []string{"Mars/Olympus", "Local", "../etc/passwd", "+25:00"} {
		_, err := Parse("@daily", zone)
		assert.ErrorContains(t, err, "time zone", zone)
	}
}

func FuzzParse(f *testing.F) {
	for expr := range badExpressions {
		f.Add(expr, uint8(0), uint32(0))
	}
	for i, expr := range []string{"30 2 * * *", "*/7 * 29 feb *", "0 22-2 1 * FRI-MON", "@weekly", "@every 1.5s"} {
		f.Add(expr, uint8(i), uint32(1741514399))
	}
	f.Fuzz(func(t *testing.T, expr string, zone uint8, seconds uint32) {
		s, err := Parse(expr, oracleZones[int(zone)%len(oracleZones)].name)
		if err != nil {
			return
		}
		after := time.Unix(int64(seconds), 0)
		first := s.Next(after)
		require.True(t, first.After(after))
		require.Equal(t, first, s.Next(first.Add(-time.Nanosecond)))

		second := s.Next(first)
		ticks, next := s.Due(first, second, second.Sub(first), 10)
		require.Equal(t, []time.Time{first, second}, ticks)
		require.True(t, next.After(second))
	})
}
