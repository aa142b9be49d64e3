// Package batch reads a batch handler's error, for the worker and for telemetry alike.
package batch

import (
	"errors"
	"fmt"
	"slices"
)

// Errors is pgwork.BatchError, which this package can't import.
type Errors interface {
	~map[int64]error
	error
}

// Split says what a handler's error means for the jobs with these ids. If it wraps or joins nothing
// but Es, each job has the errors that those hold for it. Otherwise all of them fail with whole.
func Split[E Errors](err error, ids []int64) (each map[int64]error, whole error) {
	each = map[int64]error{}
	if !collect[E](err, each) {
		return nil, err
	}
	known := slices.Sorted(slices.Values(ids))
	for id := range each {
		if _, found := slices.BinarySearch(known, id); !found {
			return nil, fmt.Errorf("the handler's BatchError has the key %d, which is not the id of a job in its batch", id)
		}
	}
	return each, nil
}

// collect adds the entries of every E in err's tree, and reports whether the tree has no other leaf.
func collect[E Errors](err error, each map[int64]error) bool {
	switch err := err.(type) { //nolint:errorlint // errors.As would stop at the first match
	case E:
		for id, own := range err {
			if earlier := each[id]; earlier != nil {
				own = errors.Join(earlier, own)
			}
			each[id] = own
		}
		return true
	case interface{ Unwrap() error }:
		return collect[E](err.Unwrap(), each)
	case interface{ Unwrap() []error }:
		causes := err.Unwrap()
		return len(causes) > 0 && !slices.ContainsFunc(causes, func(cause error) bool { return !collect[E](cause, each) })
	}
	return false
}
