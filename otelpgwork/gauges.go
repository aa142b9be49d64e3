package otelpgwork

import (
	"context"
	"errors"
	"fmt"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

// RegisterGauges reports each task's jobs by state (pgwork.jobs), the age of its oldest ready job
// (pgwork.lag) and its live workers (pgwork.workers), until the registration is unregistered.
//
// Each collection calls [admin.Client.Stats] on the queue's pool, so large counts are estimates.
// The figures are the whole queue's: every process that registers them reports the same.
func RegisterGauges(q *pgwork.Queue, opts *Options) (metric.Registration, error) {
	meter := opts.meter()
	jobs, err1 := meter.Int64ObservableGauge("pgwork.jobs", metric.WithUnit("{job}"),
		metric.WithDescription("Jobs in the queue, by task and state."))
	lag, err2 := meter.Float64ObservableGauge("pgwork.lag", metric.WithUnit("s"),
		metric.WithDescription("How long the task's oldest ready job has been ready."))
	workers, err3 := meter.Int64ObservableGauge("pgwork.workers", metric.WithUnit("{worker}"),
		metric.WithDescription("Live workers that handle the task."))
	if err := errors.Join(err1, err2, err3); err != nil {
		return nil, err
	}
	client, schema := admin.New(q), attribute.String("pgwork.schema", q.Schema())
	return meter.RegisterCallback(func(ctx context.Context, o metric.Observer) error {
		// A Prometheus scrape brings no deadline, and its other metrics wait for these.
		ctx, cancel := context.WithTimeout(ctx, 5*time.Second)
		defer cancel()
		stats, err := client.Stats(ctx)
		if err != nil {
			// Returning it would make the SDK drop every other metric of this collection.
			otel.Handle(fmt.Errorf("otelpgwork: reading the queue's stats: %w", err))
			return nil
		}
		for _, s := range stats {
			task := metric.WithAttributes(schema, semconv.MessagingDestinationName(s.Task))
			o.ObserveFloat64(lag, s.OldestReady.Seconds(), task)
			o.ObserveInt64(workers, int64(s.Workers), task)
			for state, tally := range s.Counts {
				o.ObserveInt64(jobs, tally.N, task, metric.WithAttributes(attribute.String("pgwork.job.state", string(state))))
			}
		}
		return nil
	}, jobs, lag, workers)
}
