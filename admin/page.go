package admin

import "cmp"

// PageOptions ask for a part of a list. The zero value is its start.
type PageOptions struct {
	// After is the Next of the page before, in the same list with the same filter.
	After string
	// Limit is the most items to return. The default is 100, and more than 1,000 means 1,000.
	Limit int
}

func (o PageOptions) limit() int { return min(cmp.Or(max(o.Limit, 0), 100), batchJobs) }

// Page is a part of a list.
type Page[T any] struct {
	Items []T `json:"items"`
	// Next is the After of the next page, which may turn out empty. At the end of the list it is "".
	Next string `json:"next,omitempty"`
	// Partial says that the search stopped for time before it had filled the page, perhaps before it
	// had found anything. Next carries on with it.
	Partial bool `json:"partial,omitempty"`
}

// pageOf makes a page from the answer to a query for one item more than the limit.
func pageOf[T any](items []T, limit int, cursor func(T) string) Page[T] {
	if len(items) <= limit {
		return Page[T]{Items: items}
	}
	return Page[T]{Items: items[:limit], Next: cursor(items[limit-1])}
}
