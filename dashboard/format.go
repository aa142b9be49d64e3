package dashboard

import (
	"bytes"
	"encoding/json"
	"fmt"
	"html/template"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

var formats = template.FuncMap{
	"comma": humanize.Comma, "tally": tally, "short": short, "duration": duration, "relative": relative,
	"firstLine": firstLine, "document": newDocument, "link": link, "states": admin.States, "statusText": http.StatusText,
	"canRetry": canRetry, "canCancel": canCancel, "backward": slices.Backward[[]pgwork.AttemptError], "hasSuffix": strings.HasSuffix,
}

// link returns the address of a page with parameters given as name, value, name, value. It leaves
// out blank ones.
func link(page string, pairs ...string) string {
	query := url.Values{}
	for i := 0; i < len(pairs); i += 2 {
		query.Set(pairs[i], pairs[i+1])
	}
	return address(page, withoutBlanks(query))
}

func tally(t admin.Tally) string {
	if t.Estimate {
		return "~" + short(float64(t.N))
	}
	return humanize.Comma(t.N)
}

// count writes "1 job" or "1,200 jobs".
func count(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return humanize.Comma(n) + " " + noun
}

// short writes a number with about three digits: 0.25, 12.5, 125, 12.5k.
func short(n float64) string {
	if 0 < n && n < 0.01 {
		return "<0.01"
	}
	unit := ""
	for _, larger := range []string{"k", "M", "G"} {
		if n >= 999.5 {
			n, unit = n/1000, larger
		}
	}
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.3g", n), 64)
	return humanize.FtoaWithDigits(rounded, 2) + unit
}

// duration writes at most the two largest units.
func duration(d time.Duration) string {
	const day = 24 * time.Hour
	two := func(large, small time.Duration, largeUnit, smallUnit string) string {
		return strings.TrimSuffix(fmt.Sprintf("%d%s %d%s", d/large, largeUnit, d%large/small, smallUnit), " 0"+smallUnit)
	}
	switch {
	case d <= 0:
		return "0"
	case d < time.Second:
		return fmt.Sprintf("%dms", d.Milliseconds())
	case d < 10*time.Second:
		return humanize.FtoaWithDigits(d.Seconds(), 1) + "s"
	case d < time.Minute:
		return fmt.Sprintf("%ds", d/time.Second)
	case d < time.Hour:
		return two(time.Minute, time.Second, "m", "s")
	case d < day:
		return two(time.Hour, time.Minute, "h", "m")
	}
	return two(day, time.Hour, "d", "h")
}

func relative(t time.Time) string {
	switch d := time.Until(t).Round(time.Second); {
	case d.Abs() > 365*24*time.Hour:
		return t.UTC().Format(time.DateOnly)
	case d > 0:
		return "in " + duration(d)
	case d < 0:
		return duration(-d) + " ago"
	}
	return "now"
}

func firstLine(text string) string {
	line, _, _ := strings.Cut(strings.TrimSpace(text), "\n")
	return fmt.Sprintf("%.200s", line)
}

// document is a payload or a result, fit for a page.
type document struct {
	Text, Size string
	Cut        bool
}

func newDocument(raw json.RawMessage) document {
	const mostBytes, mostIndents = 64 << 10, 4 << 20
	doc := document{Size: humanize.IBytes(uint64(len(raw)))}
	// Indentation grows with depth times lines, so deeply nested JSON is shown unindented.
	brackets := bytes.Count(raw, []byte("[")) + bytes.Count(raw, []byte("{"))
	lines := 2*brackets + bytes.Count(raw, []byte(","))
	var indented bytes.Buffer
	if len(raw) <= mostBytes && brackets*lines <= mostIndents && json.Indent(&indented, raw, "", "  ") == nil && indented.Len() <= mostBytes {
		raw = indented.Bytes()
	}
	doc.Text, doc.Cut = strings.ToValidUTF8(string(raw[:min(len(raw), mostBytes)]), ""), len(raw) > mostBytes
	return doc
}

// canRetry and canCancel choose which buttons to offer. Package admin decides what they do.
func canRetry(j *pgwork.JobInfo) bool {
	return j.State == pgwork.StateDead || j.State == pgwork.StateCanceled || j.State == pgwork.StateScheduled && j.Attempt > 0
}

func canCancel(j *pgwork.JobInfo) bool {
	return j.State != pgwork.StateDead && j.State != pgwork.StateCanceled && j.State != pgwork.StateSucceeded
}
