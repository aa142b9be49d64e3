package main

import (
	"context"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
)

type client struct {
	*testing.T
	*service
}

func (c client) send(method, path, key, body string) *httptest.ResponseRecorder {
	request, response := httptest.NewRequest(method, path, strings.NewReader(body)), httptest.NewRecorder()
	request.Header.Set("Idempotency-Key", key)
	c.routes().ServeHTTP(response, request)
	return response
}

// write stores a text, and returns the answer.
func (c client) write(method, path, key, text string) string {
	response := c.send(method, path, key, fmt.Sprintf(`{"text": %q}`, text))
	require.Equal(c, http.StatusOK, response.Code, response.Body.String())
	return response.Body.String()
}

func (c client) ids(path string) (ids []int) {
	var documents []struct{ ID int }
	body := c.send("GET", path, "", "").Body
	require.NoError(c, json.Unmarshal(body.Bytes(), &documents), body.String())
	for _, d := range documents {
		ids = append(ids, d.ID)
	}
	return ids
}

func (c client) awaitNone(rows string) {
	require.Eventually(c, func() (none bool) {
		return c.q.Pool().QueryRow(c.Context(), "select not exists (select from "+rows+")").Scan(&none) == nil && none
	}, time.Minute, 50*time.Millisecond, rows)
}

func TestTheService(t *testing.T) {
	require.NoError(t, scratch.WithQueue(t.Context(), startPostgres, func(q *pgwork.Queue) error {
		calls := make(chan time.Time, 100)
		c := client{t, &service{q, func(ctx context.Context, text string) (string, error) {
			calls <- time.Now()
			return trigrams(ctx, text)
		}}}
		require.NoError(t, c.setUp(t.Context()))
		c.checkWrites()
		c.checkStatuses()

		ctx, stop := context.WithCancel(t.Context())
		var worker sync.WaitGroup
		defer worker.Wait()
		defer stop()
		started := time.Now()
		worker.Go(func() { assert.NoError(t, c.work(ctx)) })
		c.awaitNone("pgwork.jobs where task = 'index'")
		require.Len(t, calls, 11, "one call a document, however many edits")
		for range 10 {
			<-calls
		}
		assert.GreaterOrEqual(t, (<-calls).Sub(started), 2*embedLimit.Per, "eleven calls take three windows")
		c.checkSearch()
		return nil
	}))
}

func (c client) checkWrites() {
	first := c.write("POST", "/documents", "k", "a first draft")
	c.write("POST", "/documents", "", "the gardener waters roses")
	for i := range 9 {
		c.write("POST", "/documents", "", fmt.Sprint("invoice ", i))
	}
	assert.Equal(c, first, c.write("POST", "/documents", "k", "a first draft"))
	assert.Equal(c, http.StatusUnprocessableEntity, c.send("POST", "/documents", "k", `{"text": "other"}`).Code)
	for _, bad := range []string{"", "{", "{}", `{"text": 1}`, `{"text": "\u0000"}`} {
		assert.Equal(c, http.StatusBadRequest, c.send("POST", "/documents", "", bad).Code, bad)
	}
	c.write("PUT", "/documents/1", "", "a second draft")
	c.write("PUT", "/documents/1", "", "gardeners watering roses")
	assert.Len(c, c.ids("/documents"), 10)
	assert.Equal(c, []int{11}, c.ids("/documents?after=10"))
}

func (c client) checkStatuses() {
	codes := make([]int, 4)
	var racers sync.WaitGroup
	for i := range codes {
		racers.Go(func() { codes[i] = c.send("POST", "/documents/1/review", "", "").Code })
	}
	racers.Wait()
	assert.ElementsMatch(c, []int{200, 409, 409, 409}, codes)
	assert.Equal(c, http.StatusConflict, c.send("POST", "/documents/2/published", "", "").Code)
	assert.Equal(c, http.StatusNotFound, c.send("POST", "/documents/99/review", "", "").Code)
}

func (c client) checkSearch() {
	assert.Empty(c, c.ids("/search?q=draft"))
	assert.ElementsMatch(c, []int{1, 2}, c.ids("/search?q=rose"))
	assert.Equal(c, 2, c.ids("/documents/1/similar")[0])

	exec := func(sql string) {
		_, err := c.q.Pool().Exec(c.Context(), sql)
		require.NoError(c, err)
	}
	exec(`update cache set expires_at = 'infinity'`)
	c.write("PUT", "/documents/2", "", "tulips")
	c.awaitNone("pgwork.jobs where task = 'index'")
	assert.Len(c, c.ids("/search?q=rose"), 2, "the cached answer")
	exec(`update cache set expires_at = now()`)
	c.awaitNone("cache")
	assert.Equal(c, []int{1}, c.ids("/search?q=rose"))
}
