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
	Title, Tone       string
	Headline, Caption string
	Top, Middle       string // of the y axis
	Line              string // points of an SVG polyline
	Slots             []string
}

const (
	plotHeight = 100
	mostSlots  = 72
)

// charts draws throughput, failures and lag. Each slot is one or more minutes.
func charts(minutes []admin.Minute) []chart {
	var succeeded, failed int64
	var starts []time.Time
	var throughput, failures, lags []float64
	for slot := range slices.Chunk(minutes, (len(minutes)+mostSlots-1)/mostSlots) {
		var sum admin.Minute
		for _, m := range slot {
			sum.Succeeded, sum.Failed, sum.MaxLag = sum.Succeeded+m.Succeeded, sum.Failed+m.Failed, max(sum.MaxLag, m.MaxLag)
		}
		succeeded, failed = succeeded+sum.Succeeded, failed+sum.Failed
		starts = append(starts, slot[0].Start)
		throughput = append(throughput, float64(sum.Succeeded)/float64(len(slot)))
		failures = append(failures, float64(sum.Failed)/float64(len(slot)))
		lags = append(lags, sum.MaxLag.Seconds())
	}
	seconds := func(s float64) string { return duration(time.Duration(s * float64(time.Second))) }
	share := 100 * float64(failed) / float64(max(succeeded+failed, 1))
	return []chart{
		chart{Title: "Succeeded a minute", Tone: "succeeded", Headline: short(float64(succeeded)), Caption: "in all"}.
			plot(starts, throughput, roundUp(slices.Max(throughput)), short),
		chart{Title: "Failed attempts a minute", Tone: "dead", Headline: short(float64(failed)), Caption: "in all, " + short(share) + "% of attempts"}.
			plot(starts, failures, roundUp(slices.Max(failures)), short),
		chart{Title: "Lag, from ready to claimed", Tone: "ready", Headline: seconds(slices.Max(lags)), Caption: "at worst"}.
			plot(starts, lags, roundUpSeconds(slices.Max(lags)), seconds),
	}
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
