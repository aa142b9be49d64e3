package cron

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func location(t *testing.T, name string) *time.Location {
	t.Helper()
	loc, err := time.LoadLocation(name)
	require.NoError(t, err)
	return loc
}

// lordHoweAs returns a zone with clock changes under any name, as time.Local can be.
func lordHoweAs(t *testing.T, name string) *time.Location {
	t.Helper()
	data, err := os.ReadFile("testdata/Lord_Howe.tzif")
	require.NoError(t, err)
	loc, err := time.LoadLocationFromTZData(name, data)
	require.NoError(t, err)
	return loc
}

func TestZoneNameIsReadBack(t *testing.T) {
	t.Parallel()
	for want, loc := range map[string]*time.Location{
		"UTC":                 time.UTC,
		"Europe/London":       location(t, "Europe/London"),
		"Asia/Tokyo":          location(t, "Asia/Tokyo"),
		"Australia/Lord_Howe": lordHoweAs(t, "/usr/share/zoneinfo/Australia/Lord_Howe"),
		"+05:30":              time.FixedZone("", 5*3600+1800),
		"-08:00":              time.FixedZone("UTC", -8*3600),
		"+01:00":              time.FixedZone("CET", 3600), // the zone of that name has summer time
		"-00:00:30":           time.FixedZone("odd", -30),
	} {
		name, err := ZoneName(loc)
		require.NoError(t, err)
		assert.Equal(t, want, name)
		noon := time.Date(2025, time.July, 1, 12, 0, 0, 0, loc)
		assert.Equal(t, noon.UTC(), parse(t, "0 12 * * *", name).Next(noon.Add(-20*time.Hour)), name)
	}
	name, err := ZoneName(nil)
	require.NoError(t, err)
	assert.Equal(t, "UTC", name)
}

func TestZoneNameRefusesWhatOthersWouldMisread(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"", "Office", "Europe/London"} {
		_, err := ZoneName(lordHoweAs(t, name))
		assert.ErrorContains(t, err, "time.LoadLocation", name)
	}
	_, err := ZoneName(time.FixedZone("far", 30*3600))
	assert.ErrorContains(t, err, "a day or more")
}

func TestLocalIsPinnedDownOrRefused(t *testing.T) {
	t.Parallel()
	for _, loc := range []*time.Location{time.Local, lordHoweAs(t, "Local")} {
		name, err := ZoneName(loc)
		if err != nil {
			assert.ErrorContains(t, err, "time.LoadLocation")
			continue
		}
		noon := time.Date(2025, time.July, 1, 12, 0, 0, 0, loc)
		assert.Equal(t, noon.UTC(), parse(t, "0 12 * * *", name).Next(noon.Add(-time.Hour)))
	}
}
