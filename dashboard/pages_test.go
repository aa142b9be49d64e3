package dashboard_test

import (
	"context"
	"errors"
	"fmt"
	"html"
	"net/http"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/dashboard"
)

func TestAnEmptyQueueSaysSo(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	for page, want := range map[string]string{
		"": "No jobs and no workers yet", "?period=24h": "24h ago", "jobs": "The queue is empty", "workers": "No worker is running",
		"lanes": "No job is waiting", "limits": "Nothing is limited", "schedules": "There are no schedules",
	} {
		require.Contains(t, f.text(page), want)
		require.NotContains(t, f.get(page).Body.String(), "NaN")
	}
	w := f.send("job?id=7", "")
	require.Equal(t, http.StatusNotFound, w.Code)
	require.Contains(t, textOf(w), "There is no job 7")
}

func TestAMissingSchemaIsExplained(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	q, err := pgwork.New(f.Pool(), nil)
	require.NoError(t, err)
	f.Handler, err = dashboard.New(q, dashboard.Options{Authorize: dashboard.AllowEveryone, Logger: quiet})
	require.NoError(t, err)
	w := f.send("", "")
	require.Equal(t, http.StatusInternalServerError, w.Code)
	require.Contains(t, textOf(w), "pgwork migrate")
}

func TestOverview(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	f.AddDead("a", "b", "c")
	f.Run(t, mail.Handler(func(context.Context, *job) error { return nil }), mail.With(""))
	f.Add(audit.With(""), audit.With(""), mail.With("").Delay(time.Hour))

	all := f.text("")
	require.Contains(t, all, "ready 2 running 0 scheduled 1 blocked 0 dead 3 canceled 0")
	require.Contains(t, all, "Throughput 1 succeeded")
	require.Contains(t, all, "Failures 3 failed, 75.0% of attempts")
	require.Contains(t, all, "audit has no live worker")
	require.Contains(t, f.text("?task=audit"), "ready 2 running 0 scheduled 0 blocked 0 dead 0 canceled 0 Throughput 0 succeeded")

	require.Contains(t, f.post("pause", "task=audit"), "audit is paused")
	require.NotContains(t, f.post("resume", "task=audit"), "paused")
}

func TestFilters(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	dead := f.AddDead("Disk full", "timeout")
	others := f.Add(audit.With("").Lane("a&b"), audit.With("").Group("g"), audit.With("").Unique("k").Meta("m", "x=y"))
	for query, want := range map[string][]int64{
		"task=&error=&id=": slices.Concat(dead, others), "task=audit": others, "state=DEAD": dead, "error=disk": dead[:1],
		"id=%231,+2": dead, "lane=a%26b": others[:1], "group=g": others[1:2], "key=k": others[2:], "meta=m%3Dx%3Dy": others[2:],
		"task=audit&since=2020-01-01T00:00": others, "before=2020-01-01T00:00": nil, "task=audit&state=dead": nil,
	} {
		require.Equal(t, want, f.listed("jobs?"+query), query)
	}
}

func TestPagingKeepsTheFilter(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	want := f.Add(slices.Repeat([]pgwork.Spec{mail.With("")}, 120)...)
	f.Add(audit.With(""))
	var got []int64
	next := regexp.MustCompile(`rel="next" href="([^"]+)"`)
	for link := []string{"", "jobs?task=mail"}; link != nil; {
		page := html.UnescapeString(link[1])
		got = append(got, f.listed(page)...)
		link = next.FindStringSubmatch(f.get(page).Body.String())
	}
	require.Equal(t, want, got)
}

func TestJobPage(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	parent := f.Add(mail.With("the payload").MaxAttempts(2).Meta("request", "r-1"))[0]
	child := f.Add(audit.With("").After(parent))[0]
	for range 2 {
		f.RunJob(t, mail.Handler(func(ctx context.Context, j *job) error {
			_, err := pgwork.Step(ctx, j, "reserve", func(context.Context) (int, error) { return 42, nil })
			return errors.Join(err, fmt.Errorf("failure %d", j.Attempt))
		}), parent)
	}
	page := f.text(jobPage(parent))
	for _, want := range []string{`"the payload"`, "reserve 42", "request r-1", "Attempt 2 of 2", "Children that wait for it #2 audit blocked"} {
		require.Contains(t, page, want)
	}
	require.Regexp(t, "failure 2.*failure 1", page)
	require.Contains(t, f.text(jobPage(child)), "Parents it waits for #1 mail dead")

	w := f.send("change", "do=delete&confirmed&pick=1")
	require.Equal(t, http.StatusConflict, w.Code)
	require.Contains(t, textOf(w), "Deleted 0 jobs, then stopped")
	require.Equal(t, "dead blocked", f.States(parent, child))
}

func TestAHugePayloadIsCutButDownloadsWhole(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	payload := strings.Repeat("é", 1<<20)
	id := f.Add(mail.With(payload))[0]
	require.Less(t, f.get(jobPage(id)).Body.Len(), 100_000)
	require.Contains(t, f.text(jobPage(id)), "Only the start of 2.0 MiB is shown")
	require.True(t, `"`+payload+`"` == f.get("payload?id=1").Body.String())
}

func TestWorkersLanesLimitsAndSchedules(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	f.KeepRunning(mail, mail.With("").Lane("inbox"), "new year")
	f.Add(audit.With("").Lane("inbox"), audit.With("").Lane("inbox"))
	require.Regexp(t, "holds 1, runs up to 1 .* #1 mail", f.text("workers"))
	require.Contains(t, f.text("lanes"), "inbox 2 #1 mail running")
	require.Regexp(t, `new year 0 0 1 1 \* UTC mail .* declared active`, f.text("schedules"))
	_, err := f.Queue.Pool().Exec(t.Context(), `update `+pgx.Identifier{f.Queue.Schema(), "schedule"}.Sanitize()+` set failures = 2, error = 'no such tenant'`)
	require.NoError(t, err)
	require.Regexp(t, `declared failing next try in .* no such tenant`, f.text("schedules"))

	require.Contains(t, f.post("limit", "back=limits&scope=task&name=mail&concurrency=3&rate=10&per=1M"), "mail task 1 of 3 10 in 1m")
	require.Contains(t, f.post("limit?scope=task&name=mail", "back=limits&remove"), "Nothing is limited")
}

func TestChanges(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	ids := f.AddDead("full", "full", "full", "timeout")

	require.Contains(t, f.post("change?state=dead", "do=retry&pick=1"), "Retried 1 job.")
	require.Contains(t, f.post("change?state=dead", "do=delete&pick=1&confirmed"), "Deleted 0 jobs.", "it no longer matches")
	require.Contains(t, f.post("change", "do=cancel&pick=1"), "Canceled 1 job.")
	require.Equal(t, "canceled dead dead dead", f.States(ids...))

	require.Contains(t, textOf(f.send("change?state=dead&error=full", "do-all=retry")), "Retry 2 jobs? error: full state: dead")
	require.Contains(t, textOf(f.send("change", "do=delete&pick=4")), "Delete 1 job?")
	require.Equal(t, "canceled dead dead dead", f.States(ids...))

	require.Contains(t, f.post("change?state=dead&error=full", "do-all=retry&confirmed"), "Retried 2 jobs.")
	require.Contains(t, f.post("change", "do=delete&pick=4&confirmed&back=job%3Fid%3D4"), "Deleted 1 job.")
	require.Equal(t, "canceled ready ready gone", f.States(ids...))
}
