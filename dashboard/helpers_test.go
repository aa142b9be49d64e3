package dashboard_test

import (
	"context"
	"errors"
	"html"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"net/url"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/dashboard"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/pgworktest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type job = pgwork.Job[string]

var (
	mail  = pgwork.Task[string]{Name: "mail", MaxAttempts: 1}
	audit = pgwork.Task[string]{Name: "audit"}
	quiet = slog.New(slog.DiscardHandler)
)

const secret = "a-secret-of-some-length"

type fixture struct {
	*pgworktest.Queue
	t       *testing.T
	handler http.Handler
}

func setUp(t *testing.T, opts dashboard.Options) *fixture {
	t.Parallel()
	q := pgworktest.Open(t, pgtest.Database(t), &pgwork.Options{Logger: quiet})
	if opts.Authorize == nil {
		opts.Authorize = dashboard.AllowEveryone
	}
	opts.Logger = quiet
	handler, err := dashboard.New(q.Queue, opts)
	require.NoError(t, err)
	return &fixture{q, t, handler}
}

func token(t *testing.T) dashboard.Authorizer {
	authorize, err := dashboard.Token(secret)
	require.NoError(t, err)
	return authorize
}

func (f *fixture) add(specs ...pgwork.Spec) (ids []int64) {
	f.t.Helper()
	receipts, err := f.EnqueueMany(f.t.Context(), f.Pool(), specs)
	require.NoError(f.t, err)
	for _, r := range receipts {
		ids = append(ids, r.ID)
	}
	return ids
}

// addDead leaves a dead mail job for each error.
func (f *fixture) addDead(errs ...string) (ids []int64) {
	for _, text := range errs {
		ids = append(ids, f.add(mail.With(text))...)
	}
	f.Drain(f.t, mail.Handler(func(_ context.Context, j *job) error { return errors.New(j.Payload) }))
	return ids
}

// states returns the state of each job, or "gone".
func (f *fixture) states(ids ...int64) string {
	var states []string
	for _, id := range ids {
		info, err := f.Get(f.t.Context(), id)
		if errors.Is(err, pgwork.ErrNotFound) {
			states = append(states, "gone")
			continue
		}
		require.NoError(f.t, err)
		states = append(states, string(info.State))
	}
	return strings.Join(states, " ")
}

// send makes a request with headers given as name, value. A form makes it a POST.
func (f *fixture) send(address, form string, headers ...string) *httptest.ResponseRecorder {
	r := httptest.NewRequest(http.MethodGet, "/ops/"+address, nil)
	if form != "" {
		r = httptest.NewRequest(http.MethodPost, "/ops/"+address, strings.NewReader(form))
		r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	}
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	w := httptest.NewRecorder()
	f.handler.ServeHTTP(w, r)
	return w
}

var tags = regexp.MustCompile(`<[^>]*>`)

func textOf(w *httptest.ResponseRecorder) string {
	return strings.Join(strings.Fields(html.UnescapeString(tags.ReplaceAllString(w.Body.String(), " "))), " ")
}

func (f *fixture) get(address string) *httptest.ResponseRecorder {
	f.t.Helper()
	w := f.send(address, "")
	require.Equal(f.t, http.StatusOK, w.Code, textOf(w))
	return w
}

func (f *fixture) text(address string) string {
	f.t.Helper()
	return textOf(f.get(address))
}

// post returns the text of the page that a form leads to.
func (f *fixture) post(address, form string) string {
	f.t.Helper()
	w := f.send(address, form)
	require.Equal(f.t, http.StatusSeeOther, w.Code, textOf(w))
	return f.text(w.Header().Get("Location"))
}

var pickBoxes = regexp.MustCompile(`name="pick" value="(\d+)"`)

func (f *fixture) listed(address string) (ids []int64) {
	for _, match := range pickBoxes.FindAllStringSubmatch(f.get(address).Body.String(), -1) {
		id, err := strconv.ParseInt(match[1], 10, 64)
		require.NoError(f.t, err)
		ids = append(ids, id)
	}
	return ids
}

func jobPage(id int64) string { return "job?" + url.Values{"id": {strconv.FormatInt(id, 10)}}.Encode() }

// hold runs a job of the task until the test ends, in a worker that declares a schedule.
func (f *fixture) hold(task pgwork.Task[string], spec pgwork.Spec, schedule string) int64 {
	id := f.add(spec)[0]
	started, done := make(chan struct{}, 1), make(chan error, 1)
	opts := &pgwork.WorkOptions{Concurrency: 1, Schedules: []pgwork.Schedule{{Name: schedule, Cron: "0 0 1 1 *", Spec: spec}}}
	go func() {
		done <- f.Work(f.t.Context(), opts, task.Handler(func(context.Context, *job) error {
			select {
			case started <- struct{}{}:
			default:
			}
			<-f.t.Context().Done()
			return nil
		}))
	}()
	f.t.Cleanup(func() { require.NoError(f.t, <-done) })
	<-started
	return id
}
