package main

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"reflect"
	"slices"
	"strings"
	"unicode/utf8"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/pgwork/pgwork"
)

// scanLines reads lines of UTF-8 or, after a byte order mark, UTF-16.
func scanLines(in io.Reader) *bufio.Scanner {
	scanner := bufio.NewScanner(transform.NewReader(in, unicode.BOMOverride(transform.Nop)))
	scanner.Buffer(nil, maxLineBytes)
	// ScanLines alone would search a long line from its start after every read.
	searched := 0
	scanner.Split(func(data []byte, atEOF bool) (int, []byte, error) {
		if !atEOF && bytes.IndexByte(data[searched:], '\n') < 0 {
			searched = len(data)
			return 0, nil, nil
		}
		searched = 0
		return bufio.ScanLines(data, atEOF)
	})
	return scanner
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
	} else if err := checkLineSize(line); err != nil {
		return pgwork.Spec{}, err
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
