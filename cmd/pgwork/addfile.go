package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
)

// A batch is sent when it reaches either of these.
const (
	batchLines = 5000
	batchBytes = 8 << 20
)

// maxLineError cuts a message that quotes a long value.
const maxLineError = 300

// addFile streams JSON lines into one transaction.
func addFile(ctx context.Context, cmd *cli.Command, q *pgwork.Queue, defaults newJob) error {
	in, err := openInput(ctx, cmd)
	if err != nil {
		return err
	}
	defer in.Close()
	tx, err := q.Pool().BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
	if err != nil {
		return err
	}
	defer tx.Rollback(ctx)

	bar := newProgress(cmd, "adding", -1)
	a := adder{q: q, tx: tx, sent: func(jobs int) { _ = bar.Add(jobs) }}
	err = a.addLines(ctx, in, defaults)
	_ = bar.Finish()
	if err != nil {
		return fmt.Errorf("%w; nothing was added", err)
	} else if err := tx.Commit(ctx); err != nil {
		return err
	}
	matched := ""
	if a.existing > 0 {
		matched = fmt.Sprintf(" %s matched the key of an earlier job.", plural(a.existing, "line"))
	}
	return report(cmd, map[string]int{"added": a.added, "existing": a.existing}, "Added %s.%s", plural(a.added, "job"), matched)
}

func openInput(ctx context.Context, cmd *cli.Command) (io.ReadCloser, error) {
	if cmd.String("file") == "-" {
		return standardInput(ctx, cmd), nil
	}
	return os.Open(cmd.String("file"))
}

// adder enqueues lines in batches.
type adder struct {
	q               *pgwork.Queue
	tx              pgx.Tx
	sent            func(jobs int)
	added, existing int

	specs []pgwork.Spec
	lines []int // the line number of each spec
	bytes int
}

func (a *adder) addLines(ctx context.Context, in io.Reader, defaults newJob) error {
	inherited, err := json.Marshal(defaults) // its size counts toward every line's
	if err != nil {
		return err
	}
	scanner := scanLines(in)
	number := 1
	for ; scanner.Scan(); number++ {
		line := bytes.TrimSpace(scanner.Bytes())
		if len(line) == 0 {
			continue
		}
		spec, err := parseLine(line, defaults)
		if err != nil {
			return usagef("line %d: %s", number, shorten(err.Error(), maxLineError))
		}
		a.specs, a.lines, a.bytes = append(a.specs, spec), append(a.lines, number), a.bytes+len(line)+len(inherited)
		if len(a.specs) == batchLines || a.bytes >= batchBytes {
			if err := a.flush(ctx); err != nil {
				return err
			}
		}
	}
	if err := scanner.Err(); errors.Is(err, bufio.ErrTooLong) {
		return usagef("line %d: it is over %d MiB long", number, maxLineBytes>>20)
	} else if err != nil {
		return err
	}
	return a.flush(ctx)
}

func (a *adder) flush(ctx context.Context) error {
	receipts, err := a.q.EnqueueMany(ctx, a.tx, a.specs)
	if errors.Is(err, pgwork.ErrInvalid) { // the transaction is still usable, so find the line
		for i, spec := range a.specs {
			if _, err := a.q.Enqueue(ctx, a.tx, spec); err != nil {
				return fmt.Errorf("line %d: %w", a.lines[i], err)
			}
		}
	}
	for _, receipt := range receipts {
		if receipt.Existing {
			a.existing++
		} else {
			a.added++
		}
	}
	a.sent(len(receipts))
	a.specs, a.lines, a.bytes = a.specs[:0], a.lines[:0], 0
	return err
}
