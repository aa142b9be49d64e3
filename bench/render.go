package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"html"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
)

// number rounds to three significant digits and groups thousands.
func number(value float64) string {
	value, _ = strconv.ParseFloat(fmt.Sprintf("%.3g", value), 64)
	text := strconv.FormatFloat(value, 'f', -1, 64)
	for i := len(text) - 3; value >= 1000 && i > 0; i -= 3 {
		text = text[:i] + "," + text[i:]
	}
	return text
}

func (f figure) String() string {
	if f.Capped {
		return number(f.Median) + "†"
	}
	return number(f.Median)
}

func (s sample) describe(rows []row) string {
	var parts []string
	for _, row := range rows {
		parts = append(parts, fmt.Sprint(figure{Median: s.values[row.metric], Capped: s.capped}, " ", row.metric.unit))
	}
	return strings.Join(parts, ", ")
}

func (r report) table() [][]string {
	header := slices.Concat([]string{"scenario", "work", "unit"}, r.Systems)
	for _, name := range r.Revisions {
		header = append(header, "ratio to "+strings.TrimPrefix(name, ours+"@"))
	}
	table := [][]string{append(header, "ratio", "against", "target", "met")}
	for _, l := range r.Lines {
		cells := []string{l.Scenario, l.Title, l.Unit}
		for _, name := range r.Systems {
			cell := ""
			if f, ok := l.Figures[name]; ok {
				cell = f.String()
			}
			cells = append(cells, cell)
		}
		for _, name := range r.Revisions {
			cell := ""
			if ratio, ok := l.RevisionRatios[name]; ok {
				cell = number(ratio) + "x"
			}
			cells = append(cells, cell)
		}
		ratio, met := "", ""
		if l.Against != "" {
			ratio = number(l.Ratio) + "x"
		}
		if l.Met != nil {
			met = map[bool]string{true: "yes", false: "NO"}[*l.Met]
		}
		table = append(table, append(cells, ratio, l.Against, l.Target, met))
	}
	return table
}

func (r report) footer() string {
	return fmt.Sprintf("\nMedians of %d round(s) at scale %g. A ratio above 1x favours pgwork.\n"+
		"† Stopped at the time cap (%s) or behind its pace: the figure covers the work done by then.\n%s.\n",
		r.Rounds, r.Scale, r.Cap, r.Environment)
}

func (r report) writeText(w io.Writer) error {
	columns := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	for _, cells := range r.table() {
		fmt.Fprintln(columns, strings.Join(cells, "\t"))
	}
	fmt.Fprint(columns, r.footer())
	return columns.Flush()
}

func (r report) markdown() (text []byte) {
	table := r.table()
	for _, cells := range slices.Insert(table, 1, slices.Repeat([]string{"---"}, len(table[0]))) {
		text = fmt.Appendf(text, "| %s |\n", strings.Join(cells, " | "))
	}
	return append(text, r.footer()...)
}

// chart draws every ratio to a peer as a bar from 1x, on a logarithmic scale.
func (r report) chart() []byte {
	const left, right, top, step = 380.0, 850.0, 64, 20
	lines := slices.DeleteFunc(slices.Clone(r.Lines), func(l line) bool { return !slices.Contains(r.Systems, l.Against) })
	low, high := -1.0, 1.0
	for _, l := range lines {
		low, high = min(low, math.Floor(math.Log2(l.Ratio))), max(high, math.Ceil(math.Log2(l.Ratio)))
	}
	x := func(ratio float64) float64 { return left + (right-left)*(math.Log2(ratio)-low)/(high-low) }
	bottom := top + step*len(lines)

	svg := fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 900 %d" role="img" font-family="sans-serif" font-size="12" fill="#1f2328">
<title>%[2]s</title>
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="12" y="24" font-size="15" font-weight="bold">%[2]s</text>
`, bottom+12, "How many times better pgwork is than the better of River and graphile-worker")
	for power := low; power <= high; power++ {
		svg = fmt.Appendf(svg, `<path d="M%.0f %dV%d" stroke="#d1d9e0"/><text x="%.0[1]f" y="%[4]d" text-anchor="middle">%[5]sx</text>`+"\n",
			x(math.Exp2(power)), top-4, bottom, top-10, number(math.Exp2(power)))
	}
	for i, l := range lines {
		y, colour := top+step*i, "#336791"
		if l.Ratio < 1 {
			colour = "#bc4c00"
		}
		from, to := min(x(1), x(l.Ratio)), max(x(1), x(l.Ratio))
		svg = fmt.Appendf(svg, `<text x="%.0f" y="%d" text-anchor="end">%s</text>`, left-10, y+12, html.EscapeString(l.Title))
		svg = fmt.Appendf(svg, `<rect x="%.1f" y="%d" width="%.1f" height="15" fill="%s"/>`, from, y, to-from, colour)
		svg = fmt.Appendf(svg, `<text x="%.0f" y="%d">%sx</text>`+"\n", to+5, y+12, number(l.Ratio))
	}
	return append(svg, "</svg>\n"...)
}

func (r report) save(dir string) error {
	if dir == "" {
		return nil
	}
	data, err := json.MarshalIndent(r, "", "  ")
	for name, content := range map[string][]byte{"results.json": append(data, '\n'), "results.md": r.markdown(), "results.svg": r.chart()} {
		err = errors.Join(err, os.WriteFile(filepath.Join(dir, name), content, 0o644))
	}
	return err
}
