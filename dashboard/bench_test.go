package dashboard_test

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"regexp"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/dashboard"
	"github.com/pgwork/pgwork/internal/bigqueue"
)

func bigDashboard(b *testing.B) (q *pgwork.Queue, jobs int, load func(page string) (string, error)) {
	q, jobs = bigqueue.New(b)
	handler, err := dashboard.New(q, dashboard.Options{Authorize: dashboard.AllowEveryone})
	require.NoError(b, err)
	return q, jobs, func(page string) (string, error) {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/"+page, nil))
		if w.Code != http.StatusOK {
			return "", fmt.Errorf("page %q: %s", page, textOf(w))
		}
		return w.Body.String(), nil
	}
}

// BenchmarkPages loads each page on 10 million jobs, or PGWORK_BENCH_JOBS.
func BenchmarkPages(b *testing.B) {
	_, jobs, load := bigDashboard(b)
	for _, c := range [][2]string{
		{"overview", ""}, {"overview of a day", "?period=24h"}, {"overview of a task", "?task=task_3"},
		{"jobs", "jobs"}, {"ready jobs", "jobs?state=ready"}, {"running jobs", "jobs?state=running"},
		{"dead jobs of a task", "jobs?state=dead&task=task_3"}, {"dead jobs by error", "jobs?state=dead&error=host+42"},
		{"jobs of a group", "jobs?group=tenant:7"}, {"jobs that match nothing", "jobs?error=nowhere"},
		{"dead job", jobPage(50)}, {"job in a lane", jobPage(int64(jobs) * 68 / 100)},
		{"workers", "workers"}, {"lanes", "lanes"}, {"limits", "limits"}, {"schedules", "schedules"},
	} {
		b.Run(c[0], func(b *testing.B) {
			var worst time.Duration
			for b.Loop() {
				start := time.Now()
				_, err := load(c[1])
				require.NoError(b, err)
				worst = max(worst, time.Since(start))
			}
			b.ReportMetric(1000*b.Elapsed().Seconds()/float64(b.N), "ms/page")
			b.ReportMetric(1000*worst.Seconds(), "worst-ms")
		})
	}
}

// BenchmarkOpenDashboard drains a backlog a fifth the size of the queue, with the overview open and
// without. Each drain of a pair goes first in turn, so give it an even -benchtime, such as 4x.
func BenchmarkOpenDashboard(b *testing.B) {
	q, jobs, load := bigDashboard(b)
	backlog := slices.Repeat([]pgwork.Spec{audit.With("")}, jobs/50)
	took, rounds := map[bool]time.Duration{}, 0
	drain := func(open bool) time.Duration {
		for range 10 {
			_, err := q.EnqueueMany(b.Context(), q.Pool(), backlog)
			require.NoError(b, err)
		}
		for _, statement := range []string{"vacuum pgwork.job", "checkpoint"} {
			_, err := q.Pool().Exec(b.Context(), statement)
			require.NoError(b, err)
		}
		viewing, stop := context.WithCancel(b.Context())
		var viewer errgroup.Group
		if open {
			viewer.Go(func() error { return watch(viewing, load) })
		}
		start := time.Now()
		err := q.WorkUntilIdle(b.Context(), nil, audit.Handler(func(context.Context, *job) error { return nil }))
		took := time.Since(start)
		stop()
		require.NoError(b, err)
		require.NoError(b, viewer.Wait())
		return took
	}
	drain(false) // the first grows the table
	for ; b.Loop(); rounds++ {
		first := rounds%2 == 0
		took[first] += drain(first)
		took[!first] += drain(!first)
	}
	drained := float64(rounds * 10 * len(backlog))
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(drained/took[false].Seconds(), "closed-jobs/s")
	b.ReportMetric(drained/took[true].Seconds(), "open-jobs/s")
	b.ReportMetric(100*(1-took[false].Seconds()/took[true].Seconds()), "%-lost")
}

// watch loads the overview as often as its script would.
func watch(ctx context.Context, load func(string) (string, error)) error {
	waits := regexp.MustCompile(`data-wait="(\d+)"`)
	for {
		page, err := load("")
		if err != nil {
			return err
		}
		wait, err := time.ParseDuration(waits.FindStringSubmatch(page)[1] + "ms")
		if err != nil {
			return err
		}
		select {
		case <-ctx.Done():
			return nil
		case <-time.After(wait):
		}
	}
}
