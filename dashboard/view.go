package dashboard

import (
	"bytes"
	"context"
	"html/template"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"time"
)

var templates = func() map[string]*template.Template {
	parsed := map[string]*template.Template{}
	for _, name := range []string{"overview", "jobs", "job", "workers", "lanes", "limits", "schedules", "confirm", "failure"} {
		parsed[name] = template.Must(template.New("layout.html").Funcs(formats).
			ParseFS(files, "templates/layout.html", "templates/parts.html", "templates/"+name+".html"))
	}
	return parsed
}()

// view is what a template gets.
type view[T any] struct {
	Options
	Name   string // of the template
	Query  url.Values
	Notice string
	// Wait is how long the page's script waits before it refreshes. It is 0 for never.
	Wait time.Duration
	Data T

	page string
}

// Here is the page's own address.
func (v view[T]) Here() string { return address(v.page, v.Query) }

// With is the page's address with one parameter changed, and back at the start of its list.
func (v view[T]) With(name, value string) string {
	query := maps.Clone(v.Query)
	query.Del("after")
	query.Set(name, value)
	return address(v.page, withoutBlanks(query))
}

func withoutBlanks(query url.Values) url.Values {
	maps.DeleteFunc(query, func(_ string, values []string) bool { return slices.Equal(values, []string{""}) })
	return query
}

type startKey struct{}

func withStart(r *http.Request) *http.Request {
	return r.WithContext(context.WithValue(r.Context(), startKey{}, time.Now()))
}

// A page waits refreshCostFactor times as long as it took to make before it refreshes, so that an
// open page uses at most that fraction of one connection's time.
const refreshCostFactor = 40

// show replies with a template.
func show[T any](s *server, status int, name string, data T) reply {
	return func(w http.ResponseWriter, r *http.Request) {
		v := view[T]{Options: s.Options, Name: name, Query: withoutBlanks(r.URL.Query()), Data: data, page: pageName(r)}
		v.Notice = takeNotice(v.Query)
		if r.Method == http.MethodGet && (status == http.StatusOK || status >= http.StatusInternalServerError) {
			took := time.Since(r.Context().Value(startKey{}).(time.Time))
			v.Wait = max(s.Refresh, min(refreshCostFactor*took, time.Minute))
		}
		var page bytes.Buffer
		if err := templates[name].Execute(&page, v); err != nil {
			s.Logger.Error("pgwork: a dashboard page can't be drawn", "page", name, "error", err)
			http.Error(w, "The page can't be drawn.", http.StatusInternalServerError)
			return
		}
		w.Header().Set("Content-Type", "text/html; charset=utf-8")
		w.WriteHeader(status)
		_, _ = page.WriteTo(w) // the client has gone
	}
}
