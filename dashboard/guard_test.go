package dashboard_test

import (
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/dashboard"
)

var (
	everyPage   = []string{"", "jobs", "job?id=1", "payload?id=1", "workers", "lanes", "limits", "schedules", "app.js"}
	everyAction = map[string]string{
		"change": "do=delete&pick=1&confirmed", "pause": "task=mail", "resume": "task=mail", "limit": "scope=task&name=mail&rate=1",
	}
)

func TestNewNeedsADecisionOnAccess(t *testing.T) {
	_, err := dashboard.New(&pgwork.Queue{}, dashboard.Options{})
	require.ErrorIs(t, err, pgwork.ErrInvalid)
	require.ErrorContains(t, err, "who may see")
	_, err = dashboard.New(nil, dashboard.Options{Authorize: dashboard.AllowEveryone})
	require.ErrorIs(t, err, pgwork.ErrInvalid)
	for _, weak := range []string{"", "short"} {
		_, err = dashboard.Token(weak)
		require.ErrorIs(t, err, pgwork.ErrInvalid)
	}
}

func TestAllowGuardsEverything(t *testing.T) {
	f := setUp(t, dashboard.Options{Authorize: dashboard.Allow(func(r *http.Request) bool { return r.Header.Get("Staff") == "yes" })})
	id := f.Add(mail.With(""))[0]
	for _, page := range everyPage {
		require.Equal(t, http.StatusForbidden, f.send(page, "").Code, page)
		w := f.send(page, "", "Staff", "yes")
		require.Equal(t, http.StatusOK, w.Code, page)
		require.Contains(t, w.Header().Get("Content-Security-Policy"), "default-src 'none'")
		require.NotContains(t, w.Header().Get("Content-Security-Policy"), "unsafe")
	}
	for action, form := range everyAction {
		require.Equal(t, http.StatusForbidden, f.send(action, form).Code, action)
	}
	require.Equal(t, "ready", f.States(id))
}

func TestToken(t *testing.T) {
	f := setUp(t, dashboard.Options{Authorize: token(t)})
	w := f.send("jobs?state=dead&token="+secret, "")
	require.Equal(t, "./jobs?state=dead", w.Header().Get("Location"))
	cookie := w.Result().Cookies()[0]
	require.True(t, cookie.HttpOnly)
	require.NotContains(t, cookie.String(), secret)
	require.True(t, f.send("?token="+secret, "", "X-Forwarded-Proto", "https").Result().Cookies()[0].Secure)

	require.Equal(t, http.StatusOK, f.send("jobs", "", "Cookie", cookie.Name+"="+cookie.Value).Code)
	require.Equal(t, http.StatusOK, f.send("jobs", "", "Authorization", "bearer "+secret).Code)
	for _, refused := range []*httptest.ResponseRecorder{
		f.send("jobs", ""), f.send("jobs?token=", ""), f.send("jobs?token="+secret+"x", ""),
		f.send("jobs", "", "Cookie", cookie.Name+"=wrong"), f.send("jobs", "", "Authorization", "Bearer "),
		f.send("pause?token="+secret, "task=mail"),
	} {
		require.Equal(t, http.StatusUnauthorized, refused.Code)
		require.Empty(t, refused.Result().Cookies())
	}
}

func TestReadOnly(t *testing.T) {
	f := setUp(t, dashboard.Options{ReadOnly: true})
	id := f.Add(mail.With(""))[0]
	require.NoError(t, f.LimitTask(t.Context(), f.Pool(), "mail", pgwork.Limit{Concurrency: 1}))
	for action, form := range everyAction {
		require.Equal(t, http.StatusForbidden, f.send(action, form).Code, action)
	}
	require.Equal(t, "ready", f.States(id))
	for _, page := range []string{"", "jobs?task=mail", "job?id=1", "limits"} {
		require.NotRegexp(t, `Pause mail|Retry|Delete|Remove|Set limit|checkbox`, f.get(page).Body.String(), page)
	}
}

func TestChangesNeedAPostFromTheSameOrigin(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	id := f.Add(mail.With(""))[0]
	for action, form := range everyAction {
		require.Equal(t, http.StatusForbidden, f.send(action, form, "Sec-Fetch-Site", "cross-site").Code, action)
		require.Equal(t, http.StatusForbidden, f.send(action, form, "Origin", "https://elsewhere.example").Code, action)
		require.Equal(t, http.StatusNotFound, f.send(action+"?"+form, "").Code, action)
	}
	require.Equal(t, "ready", f.States(id))
}

func TestAFormLeadsBackOnlyToTheDashboard(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	for back, want := range map[string]string{
		"./jobs?state=dead":              "./jobs?changed=0&did=pause&state=dead",
		"https://elsewhere.example/page": "./?changed=0&did=pause",
		"//elsewhere.example/jobs":       "./jobs?changed=0&did=pause",
		":":                              "./?changed=0&did=pause",
	} {
		require.Equal(t, want, f.send("pause", "task=mail&back="+back).Header().Get("Location"))
	}
}

func TestBadInputIsNamedAndChangesNothing(t *testing.T) {
	f := setUp(t, dashboard.Options{})
	id := f.Add(mail.With(""))[0]
	const deleteAll = "do-all=delete&confirmed"
	for _, c := range []struct{ address, form, want string }{
		{"?period=2h", "", `"2h" is not 1h`},
		{"?task=%00", "", "invalid"},
		{"job?id=x", "", `"x" is not a job's id`},
		{"jobs?state=late", "", `"late" is not a state`},
		{"jobs?after=nonsense", "", "invalid"},
		{"change", deleteAll, "Filter the jobs first"},
		{"change?task=", deleteAll, "Filter the jobs first"},
		{"change?task=mail", "do=delete&confirmed", "Select at least one"},
		{"change?task=mail", "do=delete&confirmed&pick=x", "not a job's id"},
		{"change?task=mail", "do=shred&pick=1", `"shred" is not`},
		{"change?task=mail&task=audit", deleteAll, "more than once"},
		{"change?task=mail&error=%zz", deleteAll, "can't be read"},
		{"change?task=mail&since=yesterday", deleteAll, "not a time"},
		{"change?task=mail&meta=k", deleteAll, "key=value"},
		{"pause", "task=", "1 to 512 bytes"},
		{"limit", "scope=lane&name=a&rate=1", "task or a group"},
		{"limit", "scope=task&name=a", "needs a concurrency or a rate"},
		{"limit", "scope=task&name=a&rate=x", "not a whole number"},
		{"limit", "scope=task&name=a&rate=1&per=soon", "not a duration"},
		{"limit", "scope=task&name=a&concurrency=-1", "invalid"},
	} {
		w := f.send(c.address, c.form)
		require.Equal(t, http.StatusBadRequest, w.Code, c)
		require.Contains(t, textOf(w), c.want)
	}
	require.Contains(t, f.post("change?task=mail&id=,", deleteAll), "Deleted 0 jobs.")
	require.Equal(t, "ready", f.States(id))
}
