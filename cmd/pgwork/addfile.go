package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/jackc/pgx/v5"
	"github.com/urfave/cli/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/pgwork/pgwork"
)

const (
	maxLineBytes = 32 << 20
	// A batch is sent when it reaches either of these.
	batchLines = 5000
	batchBytes = 8 << 20
)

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
	scanner := bufio.NewScanner(transform.NewReader(in, unicode.BOMOverride(transform.Nop)))
	scanner.Buffer(nil, maxLineBytes)
	number := 1
	for ; scanner.Scan(); number++ {
		line := bytes.TrimSpace(scanner.Bytes())
		if len(line) == 0 {
			continue
		}
		spec, err := parseLine(line, defaults)
		if err != nil {
			return usagef("line %d: %w", number, err)
		}
		a.specs, a.lines, a.bytes = append(a.specs, spec), append(a.lines, number), a.bytes+len(line)+len(defaults.Payload)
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

var jsonKinds = map[reflect.Kind]string{
	reflect.String: "a string", reflect.Int: "a whole number", reflect.Int64: "a whole number",
	reflect.Slice: "an array of ids", reflect.Map: "an object of strings",
}

// parseLine reads a line, which is trimmed and not empty, over a copy of the defaults.
func parseLine(line []byte, job newJob) (pgwork.Spec, error) {
	const example = `{"task": "send_email", "payload": {"To": "a@example.com"}}`
	if !utf8.Valid(line) || bytes.IndexByte(line, 0) >= 0 {
		return pgwork.Spec{}, errors.New("it is not UTF-8 text: save the file as UTF-8")
	} else if line[0] != '{' {
		return pgwork.Spec{}, fmt.Errorf("it is not a JSON object such as %s", example)
	}
	// Decoding writes into these.
	job.Payload, job.Meta = slices.Clone(job.Payload), maps.Clone(job.Meta)
	job.After, job.AfterFinished = slices.Clone(job.After), slices.Clone(job.AfterFinished)
	if job.MaxAttempts != nil {
		job.MaxAttempts = new(*job.MaxAttempts)
	}
	decoder := json.NewDecoder(bytes.NewReader(line))
	decoder.DisallowUnknownFields()
	err := decoder.Decode(&job)
	wrongType, isWrongType := errors.AsType[*json.UnmarshalTypeError](err)
	switch {
	case isWrongType:
		err = fmt.Errorf("%q must be %s (found: %s)", wrongType.Field, jsonKinds[wrongType.Type.Kind()], wrongType.Value)
	case errors.Is(err, io.ErrUnexpectedEOF):
		err = errors.New("the object doesn't end on this line: write each job on one line")
	case err != nil:
		err = fmt.Errorf("%s: a line looks like %s", strings.TrimPrefix(err.Error(), "json: "), example)
	case decoder.InputOffset() < int64(len(line)):
		err = errors.New("more follows the object: end each job with a line feed (LF or CRLF) and no comma")
	default:
		return job.spec()
	}
	return pgwork.Spec{}, err
}
