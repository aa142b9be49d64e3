package admin

import (
	"cmp"
	"context"
	"encoding/base64"
	"encoding/json"
	"math"
	"slices"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/store"
)

const (
	// maxPageGathered is the most ids that are sorted for the sake of one page.
	maxPageGathered = 20_000
	// stride is how many jobs a page looks at between two looks at the clock.
	stride = 2000
	// searchTime is how long a page goes on looking for matches.
	searchTime = 100 * time.Millisecond
)

// JobPage returns promptly, whatever the filter and the size of the queue, with a page of jobs as
// [Client.Summaries] gives them.
//
// Pages follow id order, unless Tasks and States select over 20,000 jobs. They then go by state, by
// task, and in the order that the jobs would run or expire; a job that moves between two pages may be
// seen twice or not at all.
func (c *Client) JobPage(ctx context.Context, f Filter, opts PageOptions) (Page[*pgwork.JobInfo], error) {
	from, err := parseCursor(opts.After)
	if err := cmp.Or(err, f.check()); err != nil {
		return Page[*pgwork.JobInfo]{}, err
	}
	deadline := time.Now().Add(searchTime)
	return read(ctx, c, func(s session) (page Page[*pgwork.JobInfo], err error) {
		search, err := s.chooseSearch(ctx, f, from)
		if err != nil {
			return page, err
		}
		var ids []int64
		for at := &from; ; {
			var found []int64
			if found, at, err = search(*at, opts.limit()-len(ids)); err != nil {
				return page, err
			}
			if ids = append(ids, found...); at == nil {
				break
			}
			if len(ids) == opts.limit() || time.Now().After(deadline) {
				page.Next, page.Partial = at.cursor(), len(ids) < opts.limit()
				break
			}
		}
		page.Items, err = s.load(ctx, store.SummaryColumns, Filter{}, ids)
		return page, err
	})
}

// search looks through one span for up to n matches. It says where to go on, or nil at the end.
type search func(from position, n int) (ids []int64, next *position, err error)

// chooseSearch keeps to the order that the first page chose: a position by id has no state.
func (s session) chooseSearch(ctx context.Context, f Filter, from position) (search, error) {
	if from.State != "" && f.IDs == nil {
		return s.searchRanges(ctx, f), nil
	}
	gathered, err := s.gather(ctx, f, maxPageGathered)
	if gathered == nil && f.indexed() && from.ID == 0 {
		return s.searchRanges(ctx, f), err
	}
	return s.searchByID(ctx, f, gathered), err
}

func (s session) searchByID(ctx context.Context, f Filter, gathered []int64) search {
	return func(from position, n int) ([]int64, *position, error) {
		in, err := s.nextSpan(ctx, gathered, from.ID, stride)
		if err != nil {
			return nil, nil, err
		}
		switch ids, err := s.match(ctx, f, in, n+1); {
		case len(ids) > n:
			return ids[:n], &position{ID: ids[n-1]}, err
		case in.until == math.MaxInt64:
			return ids, nil, err
		default:
			return ids, &position{ID: in.until}, err
		}
	}
}

func (s session) searchRanges(ctx context.Context, f Filter) search {
	return func(from position, n int) ([]int64, *position, error) {
		var seen []position
		var ids []int64
		if err := s.walk(ctx, f, from, stride, func(p position) { seen, ids = append(seen, p), append(ids, p.ID) }); err != nil {
			return nil, nil, err
		}
		matches, err := s.match(ctx, f, spanOf(ids), stride)
		var found []int64
		for i, p := range seen {
			if _, ok := slices.BinarySearch(matches, p.ID); ok {
				found = append(found, p.ID)
			}
			if len(found) == n || i == stride-1 {
				return found, &p, err
			}
		}
		return found, nil, err
	}
}

func (p position) cursor() string {
	text, _ := json.Marshal(p) // it holds nothing that can fail
	return base64.RawURLEncoding.EncodeToString(text)
}

func parseCursor(cursor string) (p position, err error) {
	if cursor == "" {
		return p, nil
	}
	text, err := base64.RawURLEncoding.DecodeString(cursor)
	if err != nil || json.Unmarshal(text, &p) != nil || checkText(p.Group) != nil {
		return p, invalid("%q is not a cursor from a page of jobs", cursor)
	}
	return p, nil
}
