package main

import (
	"encoding/json"
	"net/http"
	"slices"
	"sync"
	"time"
)

type request struct {
	event
	at     time.Time
	status int
}

// refusals are answered once each.
var refusals = map[event]int{
	{"big", "orders", 3}:    http.StatusServiceUnavailable,
	{"touchy", "orders", 2}: http.StatusTooManyRequests,
}

// receiver stands in for the customers' servers. It calls done once it has accepted every event.
type receiver struct {
	done func()

	mu       sync.Mutex
	expected int
	requests []request
}

func (r *receiver) ServeHTTP(w http.ResponseWriter, incoming *http.Request) {
	var e event
	if err := json.NewDecoder(incoming.Body).Decode(&e); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	status := http.StatusOK
	if refusal, found := refusals[e]; found && !slices.ContainsFunc(r.requests, func(old request) bool { return old.event == e }) {
		status = refusal
		w.Header().Set("Retry-After", "2")
	} else if r.expected--; r.expected == 0 {
		r.done()
	}
	r.requests = append(r.requests, request{e, time.Now(), status})
	w.WriteHeader(status)
}

func (r *receiver) seen() []request {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.requests)
}
