package main

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"time"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

// seed gives every page something to show from the start.
func seed(ctx context.Context, q *pgwork.Queue) error {
	db := q.Pool()
	for range 7 {
		o := newOrder()
		declined, err := q.Enqueue(ctx, db, chargeCard.With(o).Group(tenant()).Meta("card", "expired").Unique(fmt.Sprint("order:", o.Order)))
		if err != nil {
			return err
		}
		if _, err := q.Enqueue(ctx, db, syncInventory.With(o).After(declined.ID)); err != nil {
			return err
		}
	}
	impatient := chargeCard
	impatient.Backoff = func(int) time.Duration { return 0 }
	if err := q.WorkUntilIdle(ctx, nil, impatient.Handler(charge)); err != nil {
		return err
	}

	var jobs []pgwork.Spec
	add := func(n int, job func() pgwork.Spec) {
		for range n {
			jobs = append(jobs, job())
		}
	}
	add(30, func() pgwork.Spec { return syncInventory.With(newOrder()).Lane(warehouse()) })
	add(80, func() pgwork.Spec { return resizeImage.With(newOrder()).Group(tenant()) })
	add(860, func() pgwork.Spec { return sendReceipt.With(newOrder()).Delay(rand.N(24 * time.Hour)) })
	add(1312, func() pgwork.Spec { return reindexSearch.With(newOrder()) })
	add(3, func() pgwork.Spec { return exportLedger.With(newOrder()) })
	add(1, func() pgwork.Spec { return buildReport.With(newOrder()) })
	_, enqueueErr := q.EnqueueMany(ctx, db, jobs)
	_, historyErr := db.Exec(ctx, madeUpHistory)
	return errors.Join(enqueueErr, historyErr,
		admin.New(q).Pause(ctx, reindexSearch.Name),
		q.LimitTask(ctx, db, resizeImage.Name, pgwork.Limit{Concurrency: 4}),
		q.LimitTask(ctx, db, sendReceipt.Name, pgwork.Limit{Rate: 14, Per: time.Second}),
		q.LimitGroup(ctx, db, "tenant:*", pgwork.Limit{Concurrency: 5, Rate: 600, Per: time.Minute}),
		q.SetSchedule(ctx, db, pgwork.Schedule{Name: "month end", Cron: "0 6 1 * *", Spec: exportLedger.With(newOrder())}))
}

// madeUpHistory fills the charts with a day of waves and two incidents. It writes to a private
// table, which an application never should.
const madeUpHistory = `
insert into pgwork.activity (minute, task, succeeded, failed, max_lag)
select date_trunc('minute', now()) - ago * interval '1 minute', task,
       rate * (1 - 0.25 * sin(ago / 230.0) - 0.14 * sin(ago / 7.0) + 0.14 * random()) * (1 - 0.6 * trouble)
            * case when ago = 0 then extract(second from now()) / 60 else 1 end,
       rate * fails * (0.5 + random() + 7 * trouble),
       (0.5 + 2 * random() + 26 * exp(-least(((ago - 19) / 4.0) ^ 2, 50)) + 50 * trouble * (ago > 60)::integer) * interval '1 second'
from generate_series(0, 1439) ago,
     lateral (select exp(-least(((ago - 22) / 3.0) ^ 2, ((ago - 610) / 25.0) ^ 2, 50))) t (trouble),
     (values ('charge_card', 340, 0.03), ('send_receipt', 340, 0.01), ('deliver_webhook', 340, 0.1),
             ('resize_image', 160, 0), ('sync_inventory', 60, 0.1)) tasks (task, rate, fails)
on conflict (minute, task) do update set succeeded = excluded.succeeded`
