package pgwork

import (
	"errors"
	"fmt"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/pgwork/pgwork/internal/bounds"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/store"
)

var (
	// ErrClaimLost says that a job is no longer this run's: its lease ran out, or it was canceled.
	ErrClaimLost = engine.ErrClaimLost
	// ErrNotFound says that there is no such job or schedule.
	ErrNotFound = errors.New("pgwork: not found")
	// ErrConflict says that a job is not in a state that allows the change.
	ErrConflict = errors.New("pgwork: conflict")
	// ErrInvalid says that an argument was refused before anything was sent to the database.
	ErrInvalid = errors.New("pgwork: invalid argument")
	// ErrSchema says that the schema is missing, too old or too new. The message has the cure.
	ErrSchema = store.ErrSchema
)

// PermanentError is what [Permanent] returns.
type PermanentError struct{ Err error }

func (e *PermanentError) Error() string { return fmt.Sprint(e.Err) }
func (e *PermanentError) Unwrap() error { return e.Err }

// Permanent wraps a handler's error so that the job is dead at once, with no more attempts. It
// returns nil for nil.
func Permanent(err error) error {
	if err == nil {
		return nil
	}
	return &PermanentError{err}
}

// SnoozeError is what [Snooze] and [SnoozeGroup] return.
type SnoozeError struct {
	Delay time.Duration
	Group bool
}

func (e *SnoozeError) Error() string { return "pgwork: snoozed for " + e.Delay.String() }

// Snooze makes a handler that returns it run again after d. It spends no attempt.
func Snooze(d time.Duration) error { return &SnoozeError{Delay: d} }

// SnoozeGroup is like [Snooze], and also holds every job of this job's group for d: the answer to
// an HTTP 429. For a job without a group it is Snooze.
func SnoozeGroup(d time.Duration) error { return &SnoozeError{Delay: d, Group: true} }

// BatchError lets a batch handler fail only the jobs whose ids it holds. Each error may
// also come from [Permanent] or [Snooze]. It may be wrapped, or joined with another
// BatchError. Any other error joined to it, or an id that is not in the batch, fails the whole batch.
type BatchError map[int64]error

func (e BatchError) Error() string { return fmt.Sprintf("pgwork: %d jobs of the batch failed", len(e)) }

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

func checkName(what, name string) error {
	switch {
	case name == "":
		return invalid("the %s is empty", what)
	case len(name) > bounds.MaxNameBytes:
		return invalid("the %s is %d bytes long, and the limit is %d", what, len(name), bounds.MaxNameBytes)
	}
	return checkText(what, name)
}

func checkText(what, text string) error {
	if !utf8.ValidString(text) || strings.IndexByte(text, 0) >= 0 {
		return invalid("the %s holds a NUL or invalid UTF-8", what)
	}
	return nil
}

// storable makes any text fit to be stored as an error.
func storable(text string) string {
	text = text[:min(len(text), bounds.MaxErrorBytes)]
	text = strings.ToValidUTF8(strings.ReplaceAll(text, "\x00", "\uFFFD"), "\uFFFD")
	if len(text) > bounds.MaxErrorBytes {
		text = strings.ToValidUTF8(text[:bounds.MaxErrorBytes], "")
	}
	return text
}
