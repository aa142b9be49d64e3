// Package dashboard serves web pages for watching and mending a queue.
//
//	handler, err := dashboard.New(q, dashboard.Options{Authorize: dashboard.Allow(isStaff)})
//	mux.Handle("/admin/jobs/", handler)
//
// Every link is relative, so the handler works under any prefix that ends in a slash, stripped or
// not. It loads nothing from elsewhere, and refuses posts from other sites.
package dashboard

import (
	"cmp"
	"embed"
	"fmt"
	"log/slog"
	"net/http"
	"net/url"
	"path"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

// Options configure a dashboard. Only Authorize is required.
type Options struct {
	// Authorize decides who may see the dashboard, payloads and errors included: [Allow], [Token],
	// [AllowEveryone] or your own middleware.
	Authorize Authorizer
	// ReadOnly hides and refuses every change.
	ReadOnly bool
	// Title names the queue on every page. The default is its schema.
	Title string
	// Refresh is the least time between two updates of an open page. The default is 5 s.
	Refresh time.Duration
	// Logger hears of changes and of pages that fail. The default is [slog.Default].
	Logger *slog.Logger
}

// New returns the dashboard of q. It does no I/O.
func New(q *pgwork.Queue, opts Options) (http.Handler, error) {
	switch {
	case q == nil:
		return nil, fmt.Errorf("%w: the dashboard's queue is nil", pgwork.ErrInvalid)
	case opts.Authorize == nil:
		return nil, fmt.Errorf("%w: say who may see the dashboard: set Authorize to Allow, Token or AllowEveryone", pgwork.ErrInvalid)
	case opts.Refresh < 0:
		return nil, fmt.Errorf("%w: the dashboard's Refresh is negative", pgwork.ErrInvalid)
	}
	opts.Title = cmp.Or(opts.Title, q.Schema())
	opts.Refresh = cmp.Or(opts.Refresh, 5*time.Second)
	opts.Logger = cmp.Or(opts.Logger, slog.Default())
	s := &server{Options: opts, queue: q, admin: admin.New(q)}
	return opts.Authorize(http.NewCrossOriginProtection().Handler(s)), nil
}

type server struct {
	Options
	queue *pgwork.Queue
	admin *admin.Client
}

// A route makes the reply to a request.
type route func(*server, *http.Request) (reply, error)

// A reply is a view, a redirect or a file.
type reply func(http.ResponseWriter, *http.Request)

var (
	pages = map[string]route{
		"": (*server).overview, "jobs": (*server).jobs, "job": (*server).job, "payload": (*server).payload,
		"workers": (*server).workers, "lanes": (*server).lanes, "limits": (*server).limits, "schedules": (*server).schedules,
		"app.css": asset, "app.js": asset, "icon.svg": asset,
	}
	actions = map[string]route{
		"change": (*server).change, "pause": (*server).pause, "resume": (*server).resume, "limit": (*server).setLimit,
	}
)

const (
	policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
		"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
	maxFormBytes = 64 << 10
)

func (s *server) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Security-Policy", policy)
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Referrer-Policy", "same-origin")
	w.Header().Set("Cache-Control", "no-store")

	r = withStart(r)
	r.Body = http.MaxBytesReader(w, r.Body, maxFormBytes)
	send, err := s.answer(r)
	if err != nil {
		send = s.failure(r, err)
	}
	send(w, r)
}

func (s *server) answer(r *http.Request) (reply, error) {
	handle := pages[pageName(r)]
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		if s.ReadOnly {
			return nil, refusal{http.StatusForbidden, "This dashboard is read-only."}
		} else if r.Method != http.MethodPost {
			return nil, refusal{http.StatusNotImplemented, "The dashboard takes only GET, HEAD and POST."}
		}
		handle = actions[pageName(r)]
	}
	if handle == nil {
		return nil, refusal{http.StatusNotFound, "There is no such page. The dashboard's own address ends in a slash."}
	}
	// A pair that doesn't parse would be dropped, and a filter would then match too much.
	if err := r.ParseForm(); err != nil {
		return nil, badInput("The request can't be read: %v.", err)
	}
	return handle(s, r)
}

// pageName is the last segment of the path. All pages are siblings, so none needs to know the prefix.
func pageName(r *http.Request) string {
	_, name := path.Split(r.URL.Path)
	return name
}

// address returns a relative link to a page.
func address(page string, query url.Values) string {
	return (&url.URL{Path: "./" + page, RawQuery: query.Encode()}).String()
}

// redirect keeps the address relative, where [http.Redirect] would resolve it against a stripped path.
func redirect(w http.ResponseWriter, address string) {
	w.Header().Set("Location", address)
	w.WriteHeader(http.StatusSeeOther)
}

//go:embed assets templates
var files embed.FS

func asset(*server, *http.Request) (reply, error) {
	return func(w http.ResponseWriter, r *http.Request) {
		w.Header().Set("Cache-Control", "private, max-age=300")
		http.ServeFileFS(w, r, files, "assets/"+pageName(r))
	}, nil
}
