package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/pgwork/pgwork"
)

type order struct {
	Order    int      `json:"order"`
	Customer string   `json:"customer"`
	Cents    int      `json:"cents"`
	Items    []string `json:"items"`
}

type task = pgwork.Task[order]

var (
	chargeCard     = task{Name: "charge_card", MaxAttempts: 3, Keep: time.Minute}
	sendReceipt    = task{Name: "send_receipt"}
	deliverWebhook = task{Name: "deliver_webhook", MaxAttempts: 8}
	resizeImage    = task{Name: "resize_image"}
	syncInventory  = task{Name: "sync_inventory"}
	buildReport    = task{Name: "build_report", Keep: time.Hour}
	reindexSearch  = task{Name: "reindex_search"} // paused
	exportLedger   = task{Name: "export_ledger"}  // no worker handles it
)

func newOrder() order {
	items := []string{"kettle", "teapot", "sencha-100g", "cup", "strainer"}
	return order{48_000 + rand.N(9000), fmt.Sprintf("customer%d@example.com", rand.N(5000)), 500 + rand.N(20_000), items[rand.N(len(items)):]}
}

func tenant() string { return fmt.Sprintf("tenant:%d", 1+rand.N(6)) }

// pretend takes about so long, and fails so often.
func pretend(ctx context.Context, takes time.Duration, failRate float64, failure string) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(takes/2 + rand.N(takes)):
	}
	if rand.Float64() < failRate {
		return errors.New(failure)
	}
	return nil
}

func pretending(t task, takes time.Duration, failRate float64, failure string) pgwork.Handler {
	return t.Handler(func(ctx context.Context, _ *pgwork.Job[order]) error { return pretend(ctx, takes, failRate, failure) })
}

func charge(ctx context.Context, job *pgwork.Job[order]) error {
	reservation, err := pgwork.Step(ctx, job, "reserve stock", func(context.Context) (map[string]int, error) {
		return map[string]int{"reservation": rand.N(1_000_000)}, nil
	})
	if err != nil {
		return err
	} else if job.Meta["card"] == "expired" {
		return errors.New("POST https://pay.example.com/charges: 402 card declined")
	} else if err := pretend(ctx, 600*time.Millisecond, 0.03, "POST https://pay.example.com/charges: i/o timeout"); err != nil {
		return err
	}
	job.Then(sendReceipt.With(job.Payload), deliverWebhook.With(job.Payload).Group(job.Group))
	return job.SetResult(reservation)
}

type worker struct {
	options  pgwork.WorkOptions
	handlers []pgwork.Handler
}

func workers() []worker {
	orders := worker{pgwork.WorkOptions{Concurrency: 8, ShutdownGrace: time.Second}, []pgwork.Handler{
		chargeCard.Handler(charge),
		pretending(sendReceipt, 300*time.Millisecond, 0.01, "smtp: 451 try again later"),
		pretending(deliverWebhook, 500*time.Millisecond, 0.1, "POST https://hooks.example.com/orders: 503 Service Unavailable"),
	}}
	background := worker{pgwork.WorkOptions{Concurrency: 12, ShutdownGrace: time.Second, Schedules: []pgwork.Schedule{
		{Name: "sales report", Cron: "@every 30s", Spec: buildReport.With(newOrder())},
		{Name: "nightly stock check", Cron: "30 2 * * *", Backfill: 48 * time.Hour, Spec: syncInventory.With(newOrder())},
	}}, []pgwork.Handler{
		pretending(resizeImage, time.Second, 0, ""),
		pretending(syncInventory, 2500*time.Millisecond, 0.1, "the warehouse answered 409: stock changed meanwhile"),
		pretending(buildReport, 20*time.Second, 0, ""),
		pretending(reindexSearch, 200*time.Millisecond, 0, ""),
	}}
	return []worker{orders, orders, background}
}

// trade enqueues a second's business every second, in slow waves.
func trade(ctx context.Context, q *pgwork.Queue) error {
	for ticks := time.Tick(time.Second); ; {
		select {
		case <-ctx.Done():
			return nil
		case now := <-ticks:
			jobs := []pgwork.Spec{
				resizeImage.With(newOrder()).Group(tenant()), resizeImage.With(newOrder()).Group(tenant()),
				syncInventory.With(newOrder()).Lane(warehouse()),
			}
			for range int(6 + 2*math.Sin(float64(now.Unix())/90)) {
				jobs = append(jobs, chargeCard.With(newOrder()).Group(tenant()))
			}
			if _, err := q.EnqueueMany(ctx, q.Pool(), jobs); err != nil && ctx.Err() == nil {
				return err
			}
		}
	}
}

func warehouse() string {
	return "warehouse:" + []string{"lisbon", "leeds", "osaka", "quito"}[rand.N(4)]
}
