package admin

import (
	"context"
	"errors"
	"iter"
	"slices"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/store"
)

const (
	// batchJobs is how many jobs are loaded or changed in one transaction.
	batchJobs = 1000
	// batchBytes ends a batch of whole jobs early.
	batchBytes = 8 << 20
)

var errStopped = errors.New("the caller stopped iterating")

// Jobs yields the filter's jobs in id order, each at most once, in constant memory. It holds no
// connection while the loop's body runs, and leaves out jobs enqueued after it began. An error is
// the last thing it yields.
func (c *Client) Jobs(ctx context.Context, f Filter) iter.Seq2[*pgwork.JobInfo, error] {
	return c.stream(ctx, f, func(s session, ids []int64) ([]*pgwork.JobInfo, int, error) {
		sizes, err := column[int](ctx, s, statement("sizes"), args{"ids": ids})
		if err != nil {
			return nil, 0, err
		}
		n := 0
		for bytes := 0; n < len(ids) && bytes < batchBytes; n++ {
			bytes += sizes[n]
		}
		jobs, err := s.load(ctx, store.InfoColumns, f, ids[:n])
		return jobs, n, err
	})
}

// Summaries is like [Client.Jobs], but leaves out what may be large: RawPayload, Result and Errors.
// LastError stays.
func (c *Client) Summaries(ctx context.Context, f Filter) iter.Seq2[*pgwork.JobInfo, error] {
	return c.stream(ctx, f, func(s session, ids []int64) ([]*pgwork.JobInfo, int, error) {
		jobs, err := s.load(ctx, store.SummaryColumns, f, ids)
		return jobs, len(ids), err
	})
}

// loader loads jobs for the first n of some ids, where n is at least 1.
type loader func(s session, ids []int64) (jobs []*pgwork.JobInfo, n int, err error)

func (c *Client) stream(ctx context.Context, f Filter, load loader) iter.Seq2[*pgwork.JobInfo, error] {
	return func(yield func(*pgwork.JobInfo, error) bool) {
		err := c.scan(ctx, f, func(ids []int64) error {
			for len(ids) > 0 {
				jobs, err := read(ctx, c, func(s session) ([]*pgwork.JobInfo, error) {
					jobs, n, err := load(s, ids[:min(len(ids), batchJobs)])
					ids = ids[n:]
					return jobs, err
				})
				if err != nil {
					return err
				}
				if slices.ContainsFunc(jobs, func(job *pgwork.JobInfo) bool { return !yield(job, nil) }) {
					return errStopped
				}
			}
			return nil
		})
		if err != nil && !errors.Is(err, errStopped) {
			yield(nil, err)
		}
	}
}

// Count counts the filter's jobs one by one, which takes seconds for millions. [Client.Stats] is quick.
func (c *Client) Count(ctx context.Context, f Filter) (int64, error) {
	var count int64
	err := c.scan(ctx, f, func(ids []int64) error {
		count += int64(len(ids))
		c.progress(count)
		return nil
	})
	return count, err
}
