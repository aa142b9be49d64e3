package dashboard

import (
	"context"
	"errors"
	"fmt"
	"net/http"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

const pageSize = 50

func list[T any](s *server, r *http.Request, read func(context.Context, admin.PageOptions) (admin.Page[T], error)) (reply, error) {
	page, err := read(r.Context(), admin.PageOptions{After: r.Form.Get("after"), Limit: pageSize})
	return show(s, http.StatusOK, pageName(r), page), err
}

func (s *server) lanes(r *http.Request) (reply, error)     { return list(s, r, s.admin.BlockedLanes) }
func (s *server) limits(r *http.Request) (reply, error)    { return list(s, r, s.admin.Limits) }
func (s *server) schedules(r *http.Request) (reply, error) { return list(s, r, s.admin.Schedules) }

func (s *server) workers(r *http.Request) (reply, error) {
	workers, err := s.admin.Workers(r.Context())
	return show(s, http.StatusOK, "workers", workers), err
}

type jobList struct {
	admin.Page[*pgwork.JobInfo]
	Filter filter
}

func (s *server) jobs(r *http.Request) (reply, error) {
	f, err := parseFilter(r.URL.Query())
	if err != nil {
		return nil, err
	}
	page, err := s.admin.JobPage(r.Context(), f.Filter, admin.PageOptions{After: r.Form.Get("after"), Limit: pageSize})
	return show(s, http.StatusOK, "jobs", jobList{page, f}), err
}

func (s *server) job(r *http.Request) (reply, error) {
	detail, err := s.detail(r)
	return show(s, http.StatusOK, "job", detail), err
}

func (s *server) payload(r *http.Request) (reply, error) {
	detail, err := s.detail(r)
	return func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Content-Disposition", fmt.Sprintf(`attachment; filename="job-%d.json"`, detail.Job.ID))
		_, _ = w.Write(detail.Job.RawPayload) // the client has gone
	}, err
}

func (s *server) detail(r *http.Request) (*admin.Detail, error) {
	id, err := parseID(r.Form.Get("id"))
	if err != nil {
		return nil, err
	}
	detail, err := s.admin.Detail(r.Context(), id)
	if errors.Is(err, pgwork.ErrNotFound) {
		return nil, refusal{http.StatusNotFound, fmt.Sprintf("There is no job %d. A job that succeeds is removed, unless it has a result or its task has a Keep.", id)}
	}
	return detail, err
}
