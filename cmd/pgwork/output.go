package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/urfave/cli/v3"
)

// steersTerminal reports whether a character could move the cursor, start an escape sequence or reorder text.
func steersTerminal(r rune) bool {
	return unicode.IsControl(r) || r > unicode.MaxLatin1 && unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

func escapeWith(text string, escape func(rune) string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, steersTerminal) {
		return text
	}
	var b strings.Builder
	for _, r := range text {
		if steersTerminal(r) {
			b.WriteString(escape(r))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

// safe makes any text one line that a terminal only displays. Text from a job or a file must pass
// through it, as it does in report and printList.
func safe(text string) string {
	return escapeWith(text, func(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") })
}

// printJSON writes v on one line. It also escapes the controls that JSON would let stand.
func printJSON(w io.Writer, v any) error {
	text, err := json.Marshal(v)
	if err == nil {
		_, err = fmt.Fprintln(w, escapeWith(string(text), func(r rune) string { return fmt.Sprintf(`\u%04x`, r) }))
	}
	return err
}

// report prints a command's result: v with --json, and otherwise a line for people.
func report(cmd *cli.Command, v any, format string, a ...any) error {
	if cmd.Bool("json") {
		return printJSON(cmd.Root().Writer, v)
	}
	_, err := fmt.Fprintln(cmd.Root().Writer, safe(fmt.Sprintf(format, a...)))
	return err
}

// note tells the person something on standard error, where it doesn't disturb a pipe.
func note(cmd *cli.Command, format string, a ...any) {
	_, _ = fmt.Fprintln(cmd.Root().ErrWriter, safe(fmt.Sprintf(format, a...)))
}

// listing is how a kind of item is shown to people.
type listing[T any] struct {
	// none is said in place of an empty table.
	none   string
	header []string
	row    func(T) []string
}

// printList streams items as a table, or as JSON lines.
func printList[T any](cmd *cli.Command, l listing[T], items iter.Seq2[T, error]) (err error) {
	const alignedRows = 1000 // the most that are held back to line up their columns
	out := bufio.NewWriter(cmd.Root().Writer)
	table := tabwriter.NewWriter(out, 0, 0, 2, ' ', 0)
	defer func() { err = errors.Join(err, table.Flush(), out.Flush()) }()
	rows := 0
	for item, err := range items {
		switch rows++; {
		case err != nil:
		case cmd.Bool("json"):
			err = printJSON(out, item)
		case rows == 1:
			err = errors.Join(printRow(table, l.header), printRow(table, l.row(item)))
		case rows%alignedRows == 0:
			err = errors.Join(printRow(table, l.row(item)), table.Flush())
		default:
			err = printRow(table, l.row(item))
		}
		if err != nil {
			return err
		}
	}
	if rows == 0 && !cmd.Bool("json") {
		note(cmd, "%s", l.none)
	}
	return nil
}

func printRow(w io.Writer, cells []string) error {
	shown := make([]string, len(cells))
	for i, cell := range cells {
		if shown[i] = safe(cell); cell == "" {
			shown[i] = "-"
		}
	}
	_, err := fmt.Fprintln(w, strings.Join(shown, "\t"))
	return err
}

// each turns the result of a call into what printList takes.
func each[T any](items []T, err error) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for _, item := range items {
			if !yield(item, nil) {
				return
			}
		}
		if err != nil {
			var none T
			yield(none, err)
		}
	}
}

func shorten(text string, runes int) string {
	if short := fmt.Sprintf("%.*s", runes, text); short != text {
		return short + "…"
	}
	return text
}

const timestampLayout = "2006-01-02 15:04:05 MST"

func timestamp(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Local().Format(timestampLayout)
}

func nonzero[N int | int64](n N) string {
	if n == 0 {
		return ""
	}
	return fmt.Sprint(n)
}

func plural[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}

// passwords finds them in a URL or settings that were given in the wrong place, and so are quoted in an error.
var passwords = regexp.MustCompile(`(?i)(://[^\s:/]*:).*(@)|(password\s*=\s*).*`)

// describe words an error for the terminal.
func describe(err error) string {
	if errors.Is(err, context.Canceled) {
		return "interrupted"
	}
	text := passwords.ReplaceAllString(strings.ReplaceAll(err.Error(), "pgwork: ", ""), "${1}${3}xxxxx${2}")
	if _, ok := errors.AsType[*pgconn.ConnectError](err); ok {
		return safe(strings.Join(strings.Fields(text), " ")) +
			"\nThe database is named by --database-url or DATABASE_URL, or by PGHOST, PGUSER, PGDATABASE and the like."
	}
	return safe(text)
}
