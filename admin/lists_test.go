package admin_test

import (
	"context"
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

func TestWorkersAndLimitsShowWhatRuns(t *testing.T) {
	f := setup(t)
	require.NoError(t, f.q.LimitTask(f.ctx, f.q.Pool(), "slow", pgwork.Limit{Concurrency: 1}))
	for _, group := range []string{"t:*", "t:1"} {
		require.NoError(t, f.q.LimitGroup(f.ctx, f.q.Pool(), group, pgwork.Limit{Rate: 5, Per: time.Minute}))
	}
	id, _ := f.hold(slow.With("").Group("t:1"))
	f.exec("insert into " + quotedSchema + ".worker values ('gone', 'h', 1, '{}', '{}', 1, now(), now(), now())")

	workers := must(f.Workers(f.ctx))(t)
	require.Len(t, workers, 1)
	w := workers[0]
	assert.Equal(t, []any{os.Getpid(), []string{"slow"}, 1, 1}, []any{w.PID, w.Tasks, w.Concurrency, w.Running})
	require.Len(t, w.Jobs, 1)
	assert.Equal(t, id, w.Jobs[0].ID)
	assert.Equal(t, w.ID, must(f.Detail(f.ctx, id))(t).Worker)
	assert.Contains(t, must(f.Detail(f.ctx, f.add(slow.With(""))))(t).Why, "limit")

	assert.Equal(t, []admin.Limit{
		{Scope: "group", Name: "t:*", Rate: 5, Per: time.Minute},
		{Scope: "group", Name: "t:1", Rate: 5, Per: time.Minute, Running: 1},
		{Scope: "task", Name: "slow", Concurrency: 1, Running: 1},
	}, allPages(t, 1, func(opts admin.PageOptions) (admin.Page[admin.Limit], error) { return f.Limits(f.ctx, opts) }))
}

func TestSchedulesSayWhetherAnyoneFiresThem(t *testing.T) {
	f := setup(t)
	yearly := pgwork.Schedule{Name: "declared", Cron: "@yearly", Spec: mail.With("")}
	require.NoError(t, f.q.WorkUntilIdle(f.ctx, &pgwork.WorkOptions{Schedules: []pgwork.Schedule{yearly}}, mail.Handler(obey)))
	yearly.Name = "stored"
	require.NoError(t, f.q.SetSchedule(f.ctx, f.q.Pool(), yearly))
	f.hold(slow.With(""))

	schedules := allPages(t, 1, func(opts admin.PageOptions) (admin.Page[admin.Schedule], error) { return f.Schedules(f.ctx, opts) })
	for i := range schedules {
		assert.Equal(t, time.Date(time.Now().UTC().Year()+1, 1, 1, 0, 0, 0, 0, time.UTC), schedules[i].NextAt.UTC())
		schedules[i].NextAt = time.Time{}
	}
	assert.Equal(t, []admin.Schedule{
		{Name: "declared", Cron: "@yearly", Zone: "UTC", Task: "mail", Declared: true},
		{Name: "stored", Cron: "@yearly", Zone: "UTC", Task: "mail", Active: true},
	}, schedules)
}

func TestBlockedLanes(t *testing.T) {
	f := setup(t)
	failing := f.add(mail.With("fail").Lane("a"))
	behind := f.addMany(2, mail.With("").Lane("a"))
	f.drain()
	var singles []pgwork.Spec
	for i := range 4500 {
		singles = append(singles, resize.With("").Lane(fmt.Sprint("m", i)))
	}
	must(f.q.EnqueueMany(f.ctx, f.q.Pool(), singles))(t)
	long := f.addMany(1100, resize.With("").Lane("z"))

	for _, limit := range []int{1, 10} {
		lanes := allPages(t, limit, func(opts admin.PageOptions) (admin.Page[admin.Lane], error) { return f.BlockedLanes(f.ctx, opts) })
		require.Len(t, lanes, 2)
		a, z := lanes[0], lanes[1]
		assert.Equal(t, []any{"a", failing, "timeout", "2"}, []any{a.Name, a.Head.ID, a.Head.LastError, a.Waiting.String()})
		assert.Equal(t, []any{"z", long[0], "~1000"}, []any{z.Name, z.Head.ID, z.Waiting.String()})
	}
	assert.Contains(t, must(f.Detail(f.ctx, behind[1]))(t).Why, fmt.Sprintf("job %d is first", failing))
	assert.Contains(t, must(f.Detail(f.ctx, failing))(t).Why, "retried")
}

func TestDetail(t *testing.T) {
	f := setup(t)
	parent := f.add(mail.With("\x00"))
	children := f.addMany(101, resize.With("").After(parent))
	require.NoError(t, f.q.WorkUntilIdle(f.ctx, nil, mail.Handler(func(ctx context.Context, job *pgwork.Job[string]) error {
		for name, result := range map[string]string{"short": "\x00", "long": strings.Repeat("é", 5000)} {
			_, err := pgwork.Step(ctx, job, name, func(context.Context) (string, error) { return result, nil })
			assert.NoError(t, err)
		}
		return pgwork.Permanent(assert.AnError)
	})))

	d := must(f.Detail(f.ctx, parent))(t)
	assert.Equal(t, must(f.q.Get(f.ctx, parent))(t), d.Job)
	assert.Empty(t, d.Why)
	assert.Equal(t, []admin.Step{
		{Name: "long", Result: `"` + strings.Repeat("é", 4095), Cut: true}, {Name: "short", Result: `"\u0000"`},
	}, d.Steps.Items)
	assert.Equal(t, children[:100], idsOf(d.Children.Items))
	assert.True(t, d.Children.More)

	d = must(f.Detail(f.ctx, children[0]))(t)
	assert.Equal(t, []int64{parent}, idsOf(d.Parents.Items))
	assert.False(t, d.Parents.More)
	assert.Contains(t, d.Why, fmt.Sprintf("job %d, which is dead", parent))
	assert.Equal(t, "No live worker handles its task.", must(f.Detail(f.ctx, f.add(resize.With(""))))(t).Why)
}
