// Package browser tests the dashboard in Chromium. It is a module of its own to keep the browser
// driver out of pgwork's go.mod.
package browser

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/chromedp/cdproto/emulation"
	"github.com/chromedp/chromedp"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/dashboard"
	"github.com/pgwork/pgwork/internal/dashboardtest"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

const (
	enter  = "\r"
	secret = "a-secret-of-some-length"
)

// browser is Chromium, signed in to a dashboard behind a stripped prefix.
type browser struct {
	*dashboardtest.Fixture
	t    *testing.T
	ctx  context.Context
	base string
	down atomic.Bool
}

func openBrowser(t *testing.T) *browser {
	t.Parallel()
	authorize, err := dashboard.Token(secret)
	require.NoError(t, err)
	b := &browser{t: t, Fixture: dashboardtest.New(t, dashboard.Options{Authorize: authorize, Refresh: 50 * time.Millisecond})}
	mux := http.NewServeMux()
	mux.Handle("/admin/queue/", http.StripPrefix("/admin/queue/", http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if b.down.Load() {
			http.Error(w, "down", http.StatusBadGateway)
			return
		}
		b.Handler.ServeHTTP(w, r)
	})))
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	b.base = server.URL + "/admin/queue/"

	chromium, err := pgtest.Program("chromium")
	require.NoError(t, err)
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Minute)
	t.Cleanup(cancel)
	ctx, cancel = chromedp.NewExecAllocator(ctx, append(chromedp.DefaultExecAllocatorOptions[:],
		chromedp.ExecPath(chromium), chromedp.DisableGPU, chromedp.WindowSize(1280, 900),
		chromedp.Flag("disable-quic", true), chromedp.Flag("disable-component-update", true),
		chromedp.Flag("no-sandbox", os.Geteuid() == 0))...)
	t.Cleanup(cancel)
	b.ctx, cancel = chromedp.NewContext(ctx)
	t.Cleanup(cancel)

	// A script's exception, or anything that the content security policy blocks, fails the test.
	messages, done := chromedp.Console(b.ctx), make(chan struct{})
	go func() {
		defer close(done)
		for m, err := range messages {
			if err == nil && (m.IsException() || m.Source == "security") {
				t.Error("in the browser:", m)
			}
		}
	}()
	t.Cleanup(func() { cancel(); <-done })
	b.visit("?token=" + secret)
	return b
}

func (b *browser) do(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	require.NoError(b.t, chromedp.Do(b.ctx, steps...))
}

func (b *browser) visit(page string) {
	b.t.Helper()
	b.follow(chromedp.Navigate(b.base + page))
}

// follow takes steps that lead to another page, and waits for it.
func (b *browser) follow(steps ...chromedp.Action[chromedp.Void]) {
	b.t.Helper()
	response, err := chromedp.RunResponse(b.ctx, steps...)
	require.NoError(b.t, err)
	require.EqualValues(b.t, http.StatusOK, response.Status)
}

func (b *browser) eval(expression string) string {
	b.t.Helper()
	value, err := chromedp.Run(b.ctx, chromedp.Evaluate[string]("(async () => String("+expression+"))()", chromedp.EvalAwaitPromise))
	require.NoError(b.t, err)
	return value
}

func (b *browser) shown() string { return b.eval("document.body.innerText") }

func click(selector string) chromedp.Action[chromedp.Void] {
	return chromedp.Click(chromedp.CSS(selector))
}

func TestBrowserMendsJobsByKeyboardAndMouse(t *testing.T) {
	b := openBrowser(t)
	require.Equal(t, b.base, b.eval("location.href"), "the token leaves the address")
	ids := b.AddDead("timeout", "full", "full", "full")

	b.follow(chromedp.KeyEvent("2"))
	b.follow(chromedp.KeyEvent("/\bmail\tfull" + enter)) // chromedp types the slash too, as a keyboard would not
	b.do(chromedp.KeyEvent("jjjkx"))
	b.do(chromedp.Focus(chromedp.CSS(":checked")), chromedp.KeyEvent(enter)) // which must press no button
	require.Contains(t, b.shown(), "1 selected")
	b.follow(chromedp.Focus(chromedp.CSS(`[name=do][value=retry]`)), chromedp.KeyEvent(enter))
	require.Contains(t, b.shown(), "Retried 1 job.")
	require.Equal(t, "?error=full&task=mail", b.eval("location.search"))
	require.Equal(t, "dead dead ready dead", b.States(ids...))

	b.follow(click("#pick-all"), click(`[name=do][value=delete]`))
	b.follow(chromedp.Focus(chromedp.CSS("[autofocus]")), chromedp.KeyEvent(enter)) // "Go back"
	require.Equal(t, "dead dead ready dead", b.States(ids...))

	b.follow(click(`[name=do-all][value=delete]`))
	require.Contains(t, b.shown(), "Delete 3 jobs?")
	b.follow(click("[name=confirmed]"))
	require.Equal(t, "dead gone gone gone", b.States(ids...))

	b.follow(chromedp.KeyEvent("1"))
	b.follow(click(`[aria-label="Pause mail"]`))
	require.Contains(t, b.shown(), "Resume")
}

func TestBrowserRefreshes(t *testing.T) {
	b := openBrowser(t)
	b.visit("jobs")
	b.eval("window.samePage = true")
	b.Add(dashboardtest.Mail.With(""))
	b.do(chromedp.WaitVisible(chromedp.CSS("[name=pick]")))
	require.Equal(t, "true", b.eval("window.samePage"))

	// From here the test asks for each refresh, because a busy machine makes the timer slow.
	b.do(click("[name=pick]"), chromedp.SendKeys(chromedp.CSS("[name=task]"), "half typed"))
	b.Add(pgwork.Task[string]{Name: "audit"}.With(""))
	b.eval("await refresh()")
	require.Contains(t, b.shown(), "Paused")
	require.NotContains(t, b.shown(), "audit")

	b.do(click("[name=pick]"))
	b.eval("await refresh()")
	require.Contains(t, b.shown(), "audit")
	require.Equal(t, "half typed", b.eval(`one("[name=task]").value`))

	b.down.Store(true)
	b.eval("await refresh()")
	b.do(chromedp.WaitVisible(chromedp.CSS("[data-status=stale]")))
	require.Contains(t, b.shown(), "audit")

	const background = "getComputedStyle(document.body).backgroundColor"
	b.down.Store(false)
	light := b.eval(background)
	_, err := chromedp.Call(b.ctx, emulation.SetEmulatedMedia, emulation.SetEmulatedMediaParams{
		Features: []*emulation.MediaFeature{{Name: "prefers-color-scheme", Value: "dark"}},
	})
	require.NoError(t, err)
	require.NotEqual(t, light, b.eval(background), "the theme follows the system")
	b.do(chromedp.KeyEvent("t"))
	b.visit("workers")
	require.Equal(t, light, b.eval(background), "a chosen theme wins, and is kept")
}

func TestBrowserShowsJobTextAsTextOnAPhone(t *testing.T) {
	b := openBrowser(t)
	const markup = `"'></pre><i class=planted>&amp;</i>`
	name := fmt.Sprintf("%s%0200d", markup, 0) // long, and with nowhere to break
	task := pgwork.Task[string]{Name: name, MaxAttempts: 1}
	spec := task.With(name).Lane(name).Group(name).Meta(name, name)
	dead := b.Run(t, task.Handler(func(ctx context.Context, j *pgwork.Job[string]) error {
		_, err := pgwork.Step(ctx, j, name, func(context.Context) (string, error) { return name, nil })
		return errors.Join(err, errors.New(name))
	}), spec.Unique(name))
	b.KeepRunning(task, spec, name)
	b.Add(spec, spec.After(dead.ID))
	require.NoError(t, b.LimitTask(t.Context(), b.Pool(), name, pgwork.Limit{Concurrency: 1}))

	b.do(chromedp.EmulateViewport(360, 740))
	check := func() {
		page := b.eval("location.pathname")
		require.Contains(t, b.shown(), markup, page)
		require.Equal(t, "null", b.eval(`document.querySelector(".planted")`), page)
		assert.Empty(t, b.eval(`all("html, .card, .scroll").filter(e => e.scrollWidth > e.clientWidth).map(e => e.className)`), page)
	}
	filter := "?task=" + url.QueryEscape(name)
	for _, page := range []string{filter, fmt.Sprint("job?id=", dead.ID), "workers", "lanes", "limits", "schedules", "jobs" + filter} {
		b.visit(page)
		check()
	}
	b.follow(click(`[name=do-all][value=cancel]`))
	check()
	b.follow(click("[name=confirmed]"))
	require.Contains(t, b.shown(), "Canceled 3 jobs.")
}
