package main

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"strings"
	"text/tabwriter"

	"github.com/urfave/cli/v3"
)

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
