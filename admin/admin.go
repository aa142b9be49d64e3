// Package admin shows what a queue is doing, and mends it. The pgwork command and the dashboard are
// both built on it.
//
// It is safe beside live workers and on tables of many millions of jobs: it reads in short
// transactions, and changes jobs in small batches. Its role needs usage on the schema, execute on
// its functions and select on its tables.
//
// In JSON, a duration is a number of nanoseconds, under a name that ends in _ns.
package admin

import (
	"fmt"
	"strings"
	"unicode/utf8"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/store"
)

// Client operates one queue, through that queue's pool. It is safe for concurrent use.
type Client struct {
	q        *pgwork.Queue
	schema   store.Schema
	progress func(jobs int64)
}

// New returns a client for q. It does no I/O.
func New(q *pgwork.Queue) *Client {
	return &Client{q: q, schema: store.Schema(q.Schema()), progress: func(int64) {}}
}

func invalid(format string, a ...any) error {
	return fmt.Errorf("%w: %s", pgwork.ErrInvalid, fmt.Sprintf(format, a...))
}

// checkText refuses what PostgreSQL can't take as text.
func checkText(texts ...string) error {
	for _, text := range texts {
		if !utf8.ValidString(text) || strings.ContainsRune(text, 0) {
			return invalid("%q holds a NUL or invalid UTF-8", text)
		}
	}
	return nil
}
