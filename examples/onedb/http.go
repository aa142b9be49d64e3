package main

import (
	"cmp"
	"errors"
	"io"
	"log/slog"
	"net/http"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

const document = `json_build_object('id', id, 'status', status, 'body', body)`

// A refusal is an error that is the client's to mend.
type refusal struct {
	status int
	reason string
}

func (r refusal) Error() string { return r.reason }

// An endpoint answers a request and its body with JSON.
type endpoint func(r *http.Request, body string) (string, error)

func (e endpoint) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	body, err := io.ReadAll(http.MaxBytesReader(w, r.Body, 64<<10))
	if err != nil {
		http.Error(w, err.Error(), http.StatusRequestEntityTooLarge)
		return
	}
	answer, err := e(r, string(body))
	if refused, ok := errors.AsType[refusal](err); ok {
		http.Error(w, refused.reason, refused.status)
	} else if bad, ok := errors.AsType[*pgconn.PgError](err); ok && (bad.Code[:2] == "22" || bad.Code[:2] == "23" || bad.Code[:2] == "54") {
		http.Error(w, bad.Message, http.StatusBadRequest) // malformed, against a constraint, or too long
	} else if errors.Is(err, pgx.ErrNoRows) {
		http.NotFound(w, r)
	} else if err != nil {
		slog.Error("request failed", "route", r.Pattern, "error", err)
		http.Error(w, "internal error", http.StatusInternalServerError)
	} else {
		w.Header().Set("Content-Type", "application/json")
		_, _ = io.WriteString(w, answer+"\n")
	}
}

func (s *service) routes() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("POST /documents", endpoint(s.create))
	mux.Handle("GET /documents", endpoint(s.list))
	mux.Handle("PUT /documents/{id}", endpoint(s.edit))
	mux.Handle("POST /documents/{id}/{status}", endpoint(s.move))
	mux.Handle("GET /search", endpoint(s.search))
	mux.Handle("GET /documents/{id}/similar", endpoint(s.similar))
	return http.NewCrossOriginProtection().Handler(mux)
}

func (s *service) query(r *http.Request, sql string, args ...any) (answer string, err error) {
	err = s.q.Pool().QueryRow(r.Context(), sql, args...).Scan(&answer)
	return answer, err
}

// create makes one document for each Idempotency-Key, however often the request is sent.
func (s *service) create(r *http.Request, body string) (string, error) {
	answer, err := s.query(r, `
		insert into documents as d (request_key, request_sum, body) values (nullif($1, ''), sha256(convert_to($2, 'UTF8')), $2::text::jsonb)
		on conflict (request_key) do update set request_sum = d.request_sum where d.request_sum = excluded.request_sum
		returning `+document, r.Header.Get("Idempotency-Key"), body)
	if errors.Is(err, pgx.ErrNoRows) {
		err = refusal{http.StatusUnprocessableEntity, "this Idempotency-Key was used for another document"}
	}
	return answer, err
}

// list reads a page by key, so that a late page costs what the first does.
func (s *service) list(r *http.Request, _ string) (string, error) {
	return s.query(r, `select coalesce(json_agg(`+document+` order by id), '[]')
		from (select * from documents where id > $1::text::bigint order by id limit 10) page`, cmp.Or(r.FormValue("after"), "0"))
}

func (s *service) edit(r *http.Request, body string) (string, error) {
	return s.query(r, `update documents set body = $2::text::jsonb where id = $1::text::bigint returning `+document, r.PathValue("id"), body)
}

// move is one conditional update, so of two racing requests one wins.
func (s *service) move(r *http.Request, _ string) (string, error) {
	answer, err := s.query(r, `update documents set status = $2
		where id = $1::text::bigint and status = any (array(select before from transitions where after = $2))
		returning `+document, r.PathValue("id"), r.PathValue("status"))
	if !errors.Is(err, pgx.ErrNoRows) {
		return answer, err
	}
	status, err := s.query(r, `select status from documents where id = $1::text::bigint`, r.PathValue("id"))
	return "", cmp.Or[error](err, refusal{http.StatusConflict, "the document's status is " + status})
}

// search finds documents by their words, and caches the answer for ten seconds.
func (s *service) search(r *http.Request, _ string) (string, error) {
	answer, err := s.query(r, `select value from cache where key = $1 and expires_at > now()`, r.FormValue("q"))
	if !errors.Is(err, pgx.ErrNoRows) {
		return answer, err
	}
	return s.query(r, `
		insert into cache select $1, coalesce(json_agg(`+document+` order by rank desc), '[]'), now() + interval '10 seconds'
		from (select *, ts_rank(words, query) as rank from documents, websearch_to_tsquery('english', $1) query
		      where words @@ query order by rank desc limit 10) found
		on conflict (key) do update set value = excluded.value, expires_at = excluded.expires_at
		returning value`, r.FormValue("q"))
}

func (s *service) similar(r *http.Request, _ string) (string, error) {
	return s.query(r, `
		select (select coalesce(json_agg(`+document+` order by distance), '[]')
		        from (select *, embedding <=> this.embedding as distance from documents
		              where id <> this.id order by distance limit 10) near where distance is not null)
		from documents this where id = $1::text::bigint`, r.PathValue("id"))
}
