package admin

import (
	"context"
	"time"
)

// Minute is what workers did in one minute.
type Minute struct {
	Start     time.Time `json:"start"`
	Succeeded int64     `json:"succeeded"`
	// Failed counts attempts, whether or not their jobs had more.
	Failed int64 `json:"failed"`
	// MaxLag is the longest that a job had been ready when it was claimed.
	MaxLag time.Duration `json:"max_lag_ns"`
}

// History returns every minute of the given period, up to a day, for one task or with "" for all.
// The last is the minute under way.
func (c *Client) History(ctx context.Context, task string, period time.Duration) ([]Minute, error) {
	if err := checkText(task); err != nil {
		return nil, err
	}
	minutes := int(min(max(period, time.Minute), 24*time.Hour) / time.Minute)
	return readRecords[Minute](ctx, c, "history", args{"task": task, "minutes": minutes})
}
