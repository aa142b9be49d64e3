package dashboard

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"strconv"
	"strings"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

// A bulkChange is something that can be done to jobs.
type bulkChange struct {
	Verb, Past, Effect string
	apply              func(*admin.Client, context.Context, admin.Filter) (int64, error)
}

var bulkChanges = map[string]bulkChange{
	"retry":  {"Retry", "Retried", "Those that are dead, canceled or backing off run now, with fresh attempts.", (*admin.Client).Retry},
	"cancel": {"Cancel", "Canceled", "Those that have not finished are canceled, even if they are running.", (*admin.Client).Cancel},
	"delete": {"Delete", "Deleted", "Payloads, errors and steps go too. This can't be undone.", (*admin.Client).Delete},
}

type confirmation struct {
	bulkChange
	Filter filter
	Jobs   string
	Form   url.Values
	Back   string
}

// change applies "do" to the picked jobs, or "do-all" to all that match. Either way a job must still
// match the filter in the address. A delete, or a change to all, is first shown for confirmation.
func (s *server) change(r *http.Request) (reply, error) {
	name := cmp.Or(r.PostForm.Get("do"), r.PostForm.Get("do-all"))
	all := r.PostForm.Get("do") == ""
	change, known := bulkChanges[name]
	if !known {
		return nil, badInput("%q is not retry, cancel or delete.", name)
	}
	f, err := parseFilter(r.URL.Query())
	if err != nil {
		return nil, err
	}
	if all && f.IsZero() {
		return nil, badInput("Filter the jobs first: no change applies to the whole queue.")
	} else if !all {
		if f.IDs, err = parseIDs(r.PostForm["pick"]); err != nil {
			return nil, err
		} else if len(f.IDs) == 0 {
			return nil, badInput("Select at least one job.")
		}
	}
	if (all || name == "delete") && !r.PostForm.Has("confirmed") {
		jobs, err := s.howMany(r.Context(), f.Filter)
		return show(s, http.StatusOK, "confirm", confirmation{change, f, jobs, r.PostForm, address(origin(r))}), err
	}

	changed, err := change.apply(s.admin, r.Context(), f.Filter)
	s.Logger.Info("pgwork: jobs changed from the dashboard", "action", name, "filter", f.Terms.Encode(), "ids", f.IDs, "changed", changed)
	if err != nil {
		return nil, fmt.Errorf("%s %s, then stopped: %w", change.Past, count(changed, "job"), err)
	}
	return done(r, name, changed), nil
}

// howMany counts jobs if that is quick.
func (s *server) howMany(ctx context.Context, f admin.Filter) (string, error) {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	n, err := s.admin.Count(ctx, f)
	if err != nil && errors.Is(ctx.Err(), context.DeadlineExceeded) {
		return "all matching jobs", nil
	}
	return count(n, "job"), err
}

func (s *server) pause(r *http.Request) (reply, error)  { return s.setPaused(r, s.admin.Pause) }
func (s *server) resume(r *http.Request) (reply, error) { return s.setPaused(r, s.admin.Resume) }

func (s *server) setPaused(r *http.Request, set func(context.Context, string) error) (reply, error) {
	task := r.Form.Get("task")
	if err := set(r.Context(), task); err != nil {
		return nil, err
	}
	s.Logger.Info("pgwork: a task changed from the dashboard", "action", pageName(r), "task", task)
	return done(r, pageName(r), 0), nil
}

// setLimit removes the rule only when told to, so that a form left blank changes nothing.
func (s *server) setLimit(r *http.Request) (reply, error) {
	scope, name, did := r.Form.Get("scope"), r.Form.Get("name"), "unlimit"
	set := map[string]func(context.Context, pgwork.DB, string, pgwork.Limit) error{"task": s.queue.LimitTask, "group": s.queue.LimitGroup}[scope]
	if set == nil {
		return nil, badInput("A limit is on a task or a group, not on %q.", scope)
	}
	var limit pgwork.Limit
	var err error
	if !r.Form.Has("remove") {
		did = "limit"
		if limit, err = parseLimit(r.Form); err != nil {
			return nil, err
		}
	}
	if err := set(r.Context(), s.queue.Pool(), name, limit); err != nil {
		return nil, err
	}
	s.Logger.Info("pgwork: a limit changed from the dashboard", "scope", scope, "name", name, "limit", limit)
	return done(r, did, 0), nil
}

func parseLimit(form url.Values) (l pgwork.Limit, err error) {
	field := func(name, fallback string) string { return cmp.Or(strings.TrimSpace(form.Get(name)), fallback) }
	if l.Concurrency, err = strconv.Atoi(field("concurrency", "0")); err != nil {
		return l, badInput("The concurrency %q is not a whole number.", form.Get("concurrency"))
	}
	if l.Rate, err = strconv.Atoi(field("rate", "0")); err != nil {
		return l, badInput("The rate %q is not a whole number.", form.Get("rate"))
	}
	if l.Rate != 0 {
		if l.Per, err = time.ParseDuration(strings.ToLower(field("per", "1s"))); err != nil {
			return l, badInput("The window %q is not a duration such as 1s or 5m.", form.Get("per"))
		}
	}
	if l == (pgwork.Limit{}) {
		return l, badInput("A limit needs a concurrency or a rate above zero.")
	}
	return l, nil
}
