package main

import (
	"bytes"
	"encoding/json"
	"fmt"

	"github.com/pgwork/pgwork/internal/bounds"
)

const (
	// maxLineBytes leaves the largest payload room for white space and options.
	maxLineBytes = 2 * bounds.MaxPayloadBytes
	// maxOptionBytes bounds a line without its payload and parents.
	maxOptionBytes = 1 << 20
)

// checkLineSize refuses a line that is past a limit, without decoding it. Enqueue checks the same
// limits, but only after a line far past one has taken many times its size in memory.
func checkLineSize(line []byte) error {
	if len(line) <= maxOptionBytes {
		return nil
	}
	var large struct {
		Payload       payloadSize `json:"payload"`
		After         listSize    `json:"after"`
		AfterFinished listSize    `json:"after_finished"`
	}
	err := json.Unmarshal(line, &large)
	switch parents := large.After.items + large.AfterFinished.items; {
	case err != nil:
		return err
	case large.Payload.stored > bounds.MaxPayloadBytes:
		return fmt.Errorf("the payload is %d bytes long, and the limit is %d MiB", large.Payload.stored, bounds.MaxPayloadBytes>>20)
	case parents > bounds.MaxParents:
		return fmt.Errorf("the job has %d parents, and the limit is %d", parents, bounds.MaxParents)
	case len(line)-large.Payload.bytes-large.After.bytes-large.AfterFinished.bytes > maxOptionBytes:
		return fmt.Errorf("it is over %d MiB long, not counting its payload and parents", maxOptionBytes>>20)
	}
	return nil
}

// payloadSize is what a payload takes in its line, and the least that it takes once marshalled.
type payloadSize struct{ bytes, stored int }

func (s *payloadSize) UnmarshalJSON(text []byte) error {
	var compact bytes.Buffer
	err := json.Compact(&compact, text)
	s.bytes, s.stored = len(text), compact.Len()
	// Marshal writes each of these as six bytes. Counting them here refuses 15 MiB of HTML in 62 MiB
	// of memory where Enqueue needs 213, and the worst payload in 80 MiB where it needs 578.
	for _, escaped := range []byte("<>&") {
		s.stored += (len(`\u003c`) - 1) * bytes.Count(text, []byte{escaped})
	}
	return err
}

// listSize is what an array of numbers takes in its line, and how many it holds.
type listSize struct{ bytes, items int }

func (s *listSize) UnmarshalJSON(text []byte) error {
	s.bytes, s.items = len(text), bytes.Count(text, []byte(","))
	if bytes.ContainsAny(text, "0123456789") {
		s.items++
	}
	return nil
}
