package dashboard

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/admin"
)

func TestNumbersAndDurations(t *testing.T) {
	for n, want := range map[float64]string{0: "0", 0.001: "<0.01", 0.25: "0.25", 100: "100", 999.7: "1k", 12_345: "12.3k", 9_999_999: "10M"} {
		require.Equal(t, want, short(n))
	}
	for d, want := range map[time.Duration]string{
		0: "0", 250 * time.Millisecond: "250ms", 1500 * time.Millisecond: "1.5s", 70 * time.Second: "1m 10s", time.Hour: "1h", 50 * time.Hour: "2d 2h",
	} {
		require.Equal(t, want, duration(d))
	}
	require.Equal(t, "1,234,567", tally(admin.Tally{N: 1_234_567}))
	require.Equal(t, "~1.23M", tally(admin.Tally{N: 1_234_567, Estimate: true}))
}

func TestDeepJSONIsNotIndented(t *testing.T) {
	require.Equal(t, "[\n  1\n]", newDocument([]byte("[1]")).Text)
	deep := strings.Repeat("[", 9000) + strings.Repeat("]", 9000)
	require.Equal(t, deep, newDocument([]byte(deep)).Text)
}

func TestChartsPlotWholeMinutes(t *testing.T) {
	c := charts([]admin.Minute{{Succeeded: 40, MaxLag: 90 * time.Second}, {Succeeded: 10}, {Succeeded: 1}})
	require.Equal(t, "51", c[0].Headline)
	require.Equal(t, "40", c[0].Top)
	require.Equal(t, "0.5,0.0 1.5,75.0 ", c[0].Line)
	require.Equal(t, "0.5,100.0 1.5,100.0 ", c[1].Line)
	require.Equal(t, "2m", c[2].Top)

	day := make([]admin.Minute, 24*60)
	for i := range day {
		day[i].Succeeded = 30
	}
	slots := charts(day)[0].Slots
	require.Len(t, slots, mostSlots)
	require.Equal(t, "00:00 UTC: 30", slots[mostSlots-1], "a rate is a minute's, however wide the slot")
}
