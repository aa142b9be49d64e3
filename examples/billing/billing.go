package main

import (
	"context"
	"fmt"
	"time"
	_ "time/tzdata" // workers need the customers' zones, whatever the machine has

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork"
)

const tables = `
	create table subscriptions (customer text, name text, cents integer, card text, primary key (customer, name));
	create table invoices (
		customer text, month text, subscription text, cents integer, charge text,
		primary key (customer, month, subscription))`

type customer struct{ Name, Zone string }

type bill struct{ Customer, Month string }

type invoice struct {
	Bill         bill
	Subscription string
	Cents        int
	Card         string
}

var (
	startBilling = pgwork.Task[customer]{Name: "start_billing"}
	// A real payment service deserves the default backoff, which is too slow to watch.
	chargeInvoice = pgwork.Task[invoice]{Name: "charge_invoice", Backoff: func(int) time.Duration { return 100 * time.Millisecond }}
	summarize     = pgwork.Task[bill]{Name: "summarize"}
)

type biller struct {
	q        *pgwork.Queue
	services *services
	report   func(summary string)
}

func (b *biller) handlers() []pgwork.Handler {
	return []pgwork.Handler{startBilling.Handler(b.fanOut), chargeInvoice.Handler(b.charge), summarize.Handler(b.sumUp)}
}

// signUp bills a customer at their own midnight, on the first of each month.
func (b *biller) signUp(ctx context.Context, db pgwork.DB, c customer) error {
	zone, err := time.LoadLocation(c.Zone)
	if err != nil {
		return err
	}
	return b.q.SetSchedule(ctx, db, pgwork.Schedule{
		Name: "billing:" + c.Name, Cron: "0 0 1 * *", Location: zone,
		Backfill: 366 * 24 * time.Hour, // no month goes unbilled after downtime
		Spec:     startBilling.With(c).Group(c.Name),
	})
}

// fanOut enqueues a job for each subscription, and a summary after them. Complete makes that
// happen exactly once.
func (b *biller) fanOut(ctx context.Context, job *pgwork.Job[customer]) error {
	zone, err := time.LoadLocation(job.Payload.Zone)
	if err != nil {
		return err
	}
	due := bill{job.Payload.Name, job.Tick.In(zone).Format("2006-01")}
	return pgx.BeginFunc(ctx, b.q.Pool(), func(tx pgx.Tx) error {
		rows, _ := tx.Query(ctx, `select name, cents, card from subscriptions where customer = $1`, due.Customer)
		charges, err := pgx.CollectRows(rows, func(row pgx.CollectableRow) (pgwork.Spec, error) {
			inv := invoice{Bill: due}
			err := row.Scan(&inv.Subscription, &inv.Cents, &inv.Card)
			return chargeInvoice.With(inv).Group(due.Customer), err
		})
		if err != nil {
			return err
		}
		receipts, err := b.q.EnqueueMany(ctx, tx, charges)
		if err != nil {
			return err
		}
		var ids []int64
		for _, r := range receipts {
			ids = append(ids, r.ID)
		}
		job.Then(summarize.With(due).AfterFinished(ids...))
		return job.Complete(ctx, tx)
	})
}

// charge works in steps, so that a retry of the receipt doesn't charge the card again.
func (b *biller) charge(ctx context.Context, job *pgwork.Job[invoice]) error {
	inv := job.Payload
	charge, err := pgwork.Step(ctx, job, "charge", func(context.Context) (string, error) {
		// A crash inside a step repeats it, so the payment service gets an idempotency key too.
		return b.services.charge(job.UID(), inv.Card)
	})
	if err != nil {
		return err
	}
	if _, err := pgwork.Step(ctx, job, "receipt", func(context.Context) (bool, error) {
		return true, b.services.mailReceipt(charge)
	}); err != nil {
		return err
	}
	return pgx.BeginFunc(ctx, b.q.Pool(), func(tx pgx.Tx) error {
		if _, err := tx.Exec(ctx, `insert into invoices values ($1, $2, $3, $4, $5)`,
			inv.Bill.Customer, inv.Bill.Month, inv.Subscription, inv.Cents, charge); err != nil {
			return err
		}
		return job.Complete(ctx, tx)
	})
}

func (b *biller) sumUp(ctx context.Context, job *pgwork.Job[bill]) error {
	var cents int
	if err := b.q.Pool().QueryRow(ctx, `select coalesce(sum(cents), 0) from invoices where customer = $1 and month = $2`,
		job.Payload.Customer, job.Payload.Month).Scan(&cents); err != nil {
		return err
	}
	b.report(fmt.Sprintf("%s, %s: %d of %d invoices paid, $%d.%02d", job.Payload.Customer, job.Payload.Month,
		job.Parents-job.ParentsDead-job.ParentsCanceled, job.Parents, cents/100, cents%100))
	return nil
}
