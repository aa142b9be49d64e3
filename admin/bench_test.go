package admin_test

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/bigqueue"
)

// BenchmarkBigQueue measures every call on 10 million jobs, or PGWORK_BENCH_JOBS:
//
//	go test ./admin -run '^$' -bench BigQueue -benchtime 5x -timeout 30m
func BenchmarkBigQueue(b *testing.B) {
	q, jobs := bigqueue.New(b)
	c, ctx := admin.New(q), b.Context()
	first := admin.PageOptions{}

	timed(b, "stats", func() (any, error) { return c.Stats(ctx) })
	timed(b, "history of a day", func() (any, error) { return c.History(ctx, "", 24*time.Hour) })
	timed(b, "workers", func() (any, error) { return c.Workers(ctx) })
	timed(b, "limits", func() (any, error) { return c.Limits(ctx, first) })
	timed(b, "schedules", func() (any, error) { return c.Schedules(ctx, admin.PageOptions{After: "report:5"}) })
	timed(b, "lanes", func() (any, error) { return c.BlockedLanes(ctx, first) })
	timed(b, "detail", func() (any, error) { return c.Detail(ctx, int64(jobs)*2/3) })

	for _, page := range []struct {
		name   string
		filter admin.Filter
	}{
		{"all", admin.Filter{}},
		{"task", admin.Filter{Tasks: []string{"task_7"}}},
		{"ready", inState(pgwork.StateReady)},
		{"running", inState(pgwork.StateRunning)},
		{"scheduled", inState(pgwork.StateScheduled)},
		{"canceled", inState(pgwork.StateCanceled)},
		{"dead of a task", admin.Filter{Tasks: []string{"task_7"}, States: []pgwork.State{pgwork.StateDead}}},
		{"dead by error", admin.Filter{States: []pgwork.State{pgwork.StateDead}, ErrorContains: "host 42"}},
		{"group", admin.Filter{Groups: []string{"tenant:7"}}},
		{"no match", admin.Filter{ErrorContains: "no such error"}},
		{"no match among the ready", admin.Filter{States: []pgwork.State{pgwork.StateReady}, Keys: []string{"none"}}},
	} {
		b.Run("page/"+page.name, func(b *testing.B) {
			var got admin.Page[*pgwork.JobInfo]
			for b.Loop() {
				got = must(c.JobPage(ctx, page.filter, first))(b)
			}
			b.ReportMetric(float64(len(got.Items)), "jobs")
			reportMilliseconds(b)
		})
	}

	b.Run("list a tenth", func(b *testing.B) {
		var listed int
		var peak uint64
		for b.Loop() {
			listed = 0
			for _, err := range c.Jobs(ctx, admin.Filter{}) {
				require.NoError(b, err)
				if listed++; listed%(jobs/1000+1) == 0 {
					var m runtime.MemStats
					runtime.ReadMemStats(&m)
					peak = max(peak, m.HeapAlloc)
				}
				if listed == jobs/10 {
					break
				}
			}
		}
		b.ReportMetric(float64(listed*b.N)/b.Elapsed().Seconds(), "jobs/s")
		b.ReportMetric(float64(peak)/1e6, "peak-heap-MB")
	})

	b.Run("retry the dead", func(b *testing.B) {
		var retried int64
		for b.Loop() {
			retried = must(c.Retry(ctx, inState(pgwork.StateDead)))(b)
			b.StopTimer()
			must(q.Pool().Exec(ctx, `update pgwork.job set state = 'dead', due_at = 'infinity', finished_at = now()
				where id = any (array(select generate_series(50, $1::bigint / 2, 50)))`, jobs))(b)
			b.StartTimer()
		}
		b.ReportMetric(float64(retried), "jobs")
		reportMilliseconds(b)
	})
}

func timed(b *testing.B, name string, call func() (any, error)) {
	b.Run(name, func(b *testing.B) {
		for b.Loop() {
			must(call())(b)
		}
		reportMilliseconds(b)
	})
}

func reportMilliseconds(b *testing.B) {
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(b.Elapsed().Seconds()*1000/float64(b.N), "ms/op")
}
