package torture

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/test/torture/history"
)

const changeLimitsEvery = 1500 * time.Millisecond

// Each group with this prefix may start one job, and is then held until the drain removes its rule.
const hourlyPrefix = "tenant:hourly:"

const hourlyRule = "group:" + hourlyPrefix + "*"

var firstLimits = map[string]history.Rule{
	"task:" + taskNarrow: {Concurrency: 2},
	"task:" + taskRated:  {Rate: 45, Per: time.Second},
	"group:host:*":       {Rate: 8, Per: 800 * time.Millisecond},
	"group:tenant:*":     {Concurrency: 2, Rate: 10, Per: 500 * time.Millisecond},
	hourlyRule:           {Rate: 1, Per: time.Hour},
}

// changeLimits tightens, loosens, adds and removes rules until ctx ends.
func (c *coordinator) changeLimits(ctx context.Context) error {
	rng := rand.New(rand.NewPCG(c.Seed, 1))
	for engine.Sleep(ctx, changeLimitsEvery) {
		rule := history.Rule{Concurrency: 1 + rng.IntN(3), Rate: 5 + rng.IntN(10), Per: 500 * time.Millisecond}
		sometimes := pick(rng, rule, history.Rule{Concurrency: rule.Concurrency}, history.Rule{})
		err := c.setLimits(context.WithoutCancel(ctx), pick(rng, []map[string]history.Rule{
			{"group:tenant:*": rule},
			{"group:tenant:hot:*": sometimes, fmt.Sprint("group:tenant:", rng.IntN(10)): sometimes},
			{"group:team:*": sometimes},
			{"task:" + taskNarrow: {Concurrency: 1 + rule.Concurrency}},
		}...))
		if err != nil {
			return err
		}
	}
	return nil
}

// setLimits changes some rules, and tells the checker of them all. It keeps clear of faults on the
// server, so that no change is lost.
func (c *coordinator) setLimits(ctx context.Context, changes map[string]history.Rule) error {
	c.serverBusy.Lock()
	defer c.serverBusy.Unlock()
	began := history.Now()
	err := c.retry(ctx, func() error {
		return pgx.BeginFunc(ctx, c.pool, func(tx pgx.Tx) error {
			for name, rule := range changes {
				set := c.q.LimitGroup
				scope, name, _ := strings.Cut(name, ":")
				if scope == "task" {
					set = c.q.LimitTask
				}
				if err := set(ctx, tx, name, pgwork.Limit(rule)); err != nil {
					return err
				}
			}
			return nil
		})
	})
	maps.Copy(c.limits, changes)
	maps.DeleteFunc(c.limits, func(_ string, rule history.Rule) bool { return rule == history.Rule{} })
	c.log.Add(history.Event{Kind: history.Limits, Rules: c.limits, Then: began})
	return err
}
