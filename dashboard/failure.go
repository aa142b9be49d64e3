package dashboard

import (
	"errors"
	"fmt"
	"net/http"

	"github.com/pgwork/pgwork"
)

// refusal is an error with its own HTTP status.
type refusal struct {
	Status  int
	Message string
}

func (e refusal) Error() string { return e.Message }

func badInput(format string, args ...any) error {
	return refusal{http.StatusBadRequest, fmt.Sprintf(format, args...)}
}

func (s *server) failure(r *http.Request, err error) reply {
	shown := refusal{http.StatusInternalServerError, err.Error()}
	switch {
	case errors.As(err, &shown):
	case errors.Is(err, pgwork.ErrInvalid):
		shown.Status = http.StatusBadRequest
	case errors.Is(err, pgwork.ErrConflict):
		shown.Status = http.StatusConflict
	case r.Context().Err() == nil:
		s.Logger.Error("pgwork: a dashboard request failed", "page", pageName(r), "error", err)
	}
	return show(s, shown.Status, "failure", shown)
}
