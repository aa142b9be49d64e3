package dashboard

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"

	"github.com/pgwork/pgwork/admin"
)

// A chart is drawn in a box that is one unit wide for each slot, and plotHeight high.
type chart struct {
	Title, Tone, Unit string
	Headline, Caption string
	Top, Middle       string // of the y axis
	Line              string // points of an SVG polyline
	Slots             []string
}

const (
	plotHeight = 100
	mostSlots  = 72
)

// charts draws throughput, failures and lag. Each slot is one or more minutes. The minute under way
// counts in the headlines only, because drawn it would look like a drop.
func charts(minutes []admin.Minute) []chart {
	var starts []time.Time
	var throughput, failures, lags []float64
	for slot := range slices.Chunk(minutes[:len(minutes)-1], (len(minutes)+mostSlots-1)/mostSlots) {
		part := sum(slot)
		starts = append(starts, slot[0].Start)
		throughput = append(throughput, float64(part.Succeeded)/float64(len(slot)))
		failures = append(failures, float64(part.Failed)/float64(len(slot)))
		lags = append(lags, part.MaxLag.Seconds())
	}
	all := sum(minutes)
	share := fmt.Sprintf("failed, %.1f%% of attempts", 100*float64(all.Failed)/float64(max(all.Succeeded+all.Failed, 1)))
	seconds := func(s float64) string { return duration(time.Duration(s * float64(time.Second))) }
	return []chart{
		chart{Title: "Throughput", Tone: "succeeded", Unit: "jobs a minute", Headline: short(float64(all.Succeeded)), Caption: "succeeded"}.
			plot(starts, throughput, roundUp(slices.Max(throughput)), short),
		chart{Title: "Failures", Tone: "dead", Unit: "attempts a minute", Headline: short(float64(all.Failed)), Caption: share}.
			plot(starts, failures, roundUp(slices.Max(failures)), short),
		chart{Title: "Lag", Tone: "ready", Unit: "from ready to claimed", Headline: duration(all.MaxLag), Caption: "at worst"}.
			plot(starts, lags, roundUpSeconds(slices.Max(lags)), seconds),
	}
}

func sum(minutes []admin.Minute) (all admin.Minute) {
	for _, m := range minutes {
		all.Succeeded, all.Failed, all.MaxLag = all.Succeeded+m.Succeeded, all.Failed+m.Failed, max(all.MaxLag, m.MaxLag)
	}
	return all
}

func (c chart) plot(starts []time.Time, values []float64, top float64, format func(float64) string) chart {
	c.Top, c.Middle = format(top), format(top/2)
	var line strings.Builder
	for i, value := range values {
		fmt.Fprintf(&line, "%d.5,%.1f ", i, plotHeight*(1-value/top))
		c.Slots = append(c.Slots, starts[i].UTC().Format("15:04 UTC: ")+format(value))
	}
	c.Line = line.String()
	return c
}

// roundUp returns a round number, with a round half, that is at least n and above zero.
func roundUp(n float64) float64 {
	if n <= 0 {
		return 2
	}
	power := math.Pow(10, math.Floor(math.Log10(n)))
	for _, step := range []float64{1, 2, 3, 4, 6, 8} {
		if n <= step*power {
			return step * power
		}
	}
	return 10 * power
}

func roundUpSeconds(n float64) float64 {
	for _, unit := range []float64{3600, 60} {
		if n > unit {
			return unit * roundUp(n/unit)
		}
	}
	return roundUp(n)
}
