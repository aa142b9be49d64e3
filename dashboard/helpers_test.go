package dashboard_test

import (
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
	"github.com/pgwork/pgwork/internal/dashboardtest"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type job = pgwork.Job[string]

var (
	mail  = dashboardtest.Mail
	audit = pgwork.Task[string]{Name: "audit"}
	quiet = slog.New(slog.DiscardHandler)
)

const secret = "a-secret-of-some-length"

type fixture struct {
	*dashboardtest.Fixture
	t *testing.T
}

func setUp(t *testing.T, opts dashboard.Options) *fixture {
	t.Parallel()
	return &fixture{dashboardtest.New(t, opts), t}
}

func token(t *testing.T) dashboard.Authorizer {
	authorize, err := dashboard.Token(secret)
	require.NoError(t, err)
	return authorize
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
	f.Handler.ServeHTTP(w, r)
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
