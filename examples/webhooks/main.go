// Command webhooks delivers events over HTTP to a local server: in order for each endpoint, in turns
// between customers, within a rate limit, and honouring Retry-After.
package main

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
	"github.com/pgwork/pgwork/internal/pgtest"
)

type event struct {
	Customer string
	Endpoint string
	Number   int
}

type delivery struct {
	URL   string
	Event event
}

var deliver = pgwork.Task[delivery]{
	Name:    "deliver_webhook",
	Timeout: 10 * time.Second,
	// Real endpoints deserve the default backoff, which is too slow to watch.
	Backoff: func(attempt int) time.Duration { return time.Duration(attempt) * 100 * time.Millisecond },
}

var perCustomer = pgwork.Limit{Rate: 10, Per: time.Second}

// The lane keeps an endpoint's events in order, and the group makes customers take turns.
func deliveryOf(baseURL string, e event) pgwork.Spec {
	url := baseURL + "/" + e.Customer + "/" + e.Endpoint
	return deliver.With(delivery{url, e}).Lane(url).Group("customer:" + e.Customer)
}

func post(ctx context.Context, job *pgwork.Job[delivery]) error {
	body, err := json.Marshal(job.Payload.Event)
	if err != nil {
		return pgwork.Permanent(err)
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, job.Payload.URL, bytes.NewReader(body))
	if err != nil {
		return pgwork.Permanent(err)
	}
	request.Header.Set("Content-Type", "application/json")
	// A crash can repeat a delivery, and the id lets the receiver tell.
	request.Header.Set("Webhook-Id", job.UID())
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	switch {
	case response.StatusCode < 300:
		return nil
	case response.StatusCode == http.StatusTooManyRequests:
		return pgwork.SnoozeGroup(retryAfter(response.Header.Get("Retry-After")))
	case response.StatusCode == http.StatusGone:
		return pgwork.Permanent(errors.New(response.Status))
	}
	return errors.New(response.Status)
}

// retryAfter reads seconds or a date, and keeps the wait between a second and an hour.
func retryAfter(header string) time.Duration {
	var wait time.Duration
	if seconds, err := strconv.ParseInt(header, 10, 32); err == nil {
		wait = time.Duration(seconds) * time.Second
	} else if date, err := http.ParseTime(header); err == nil {
		wait = time.Until(date)
	}
	return min(max(wait, time.Second), time.Hour)
}

// backlog has one customer's flood ahead of everyone else's events.
func backlog() (events []event) {
	for _, feed := range []event{{"big", "orders", 15}, {"big", "refunds", 15}, {"small", "orders", 3}, {"touchy", "orders", 3}} {
		for n := range feed.Number {
			events = append(events, event{feed.Customer, feed.Endpoint, n + 1})
		}
	}
	return events
}

func main() {
	scratch.Main(func(ctx context.Context) error {
		return scratch.WithQueue(ctx, pgtest.Find, func(q *pgwork.Queue) error {
			requests, err := run(ctx, q)
			for _, r := range requests {
				fmt.Printf("%5.2fs  %-6s  %-7s  #%-2d  %d\n", r.at.Sub(requests[0].at).Seconds(), r.Customer, r.Endpoint, r.Number, r.status)
			}
			return err
		})
	})
}

// run delivers the backlog, and returns the requests that the receiver saw.
func run(ctx context.Context, q *pgwork.Queue) ([]request, error) {
	working, finish := context.WithCancel(ctx)
	defer finish()
	events := backlog()
	endpoints := &receiver{expected: len(events), done: finish}
	web := httptest.NewServer(endpoints)
	defer web.Close()

	if err := q.LimitGroup(ctx, q.Pool(), "customer:*", perCustomer); err != nil {
		return nil, err
	}
	var jobs []pgwork.Spec
	for _, e := range events {
		jobs = append(jobs, deliveryOf(web.URL, e))
	}
	if _, err := q.EnqueueMany(ctx, q.Pool(), jobs); err != nil {
		return nil, err
	}
	err := q.Work(working, nil, deliver.Handler(post))
	return endpoints.seen(), errors.Join(err, ctx.Err())
}
