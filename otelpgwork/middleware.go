// Package otelpgwork reports a queue to OpenTelemetry.
//
// [Middleware] carries the trace from enqueue to run, and records spans and metrics by the
// messaging conventions, with the task as the destination. [RegisterGauges] adds the queue's depth
// and lag. No payload is recorded.
package otelpgwork

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"strconv"
	"time"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/propagation"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/semconv/v1.45.0/messagingconv"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/batch"
)

const scope = "github.com/pgwork/pgwork/otelpgwork"

// Options say where telemetry goes. Nil options, like zero fields, mean the defaults.
type Options struct {
	// TracerProvider defaults to the global one.
	TracerProvider trace.TracerProvider
	// MeterProvider defaults to the global one.
	MeterProvider metric.MeterProvider
	// Propagator writes to a job's metadata and reads from it. The default is W3C trace context
	// alone, so that baggage is stored only if you ask.
	Propagator propagation.TextMapPropagator
	// NewTraces starts a trace for each run, linked to the enqueue, in place of continuing the
	// enqueue's trace. It suits jobs that run long after they were enqueued.
	NewTraces bool
}

func (o *Options) meter() metric.Meter {
	provider := otel.GetMeterProvider()
	if o != nil && o.MeterProvider != nil {
		provider = o.MeterProvider
	}
	return provider.Meter(scope, metric.WithSchemaURL(semconv.SchemaURL))
}

// Middleware traces and measures every enqueue and every run. Put it first in
// [pgwork.Options.Middleware], in producers and workers alike.
func Middleware(opts *Options) pgwork.Middleware {
	opts = cmp.Or(opts, &Options{})
	meter := opts.meter()
	seconds := metric.WithExplicitBucketBoundaries(
		0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 30, 60, 300, 1800)
	sent, err1 := messagingconv.NewClientSentMessages(meter)
	sendTime, err2 := messagingconv.NewClientOperationDuration(meter, seconds)
	consumed, err3 := messagingconv.NewClientConsumedMessages(meter)
	processTime, err4 := messagingconv.NewProcessDuration(meter, seconds)
	if err := errors.Join(err1, err2, err3, err4); err != nil {
		otel.Handle(err) // an instrument that failed records nothing
	}
	m := &middleware{
		tracer:     cmp.Or(opts.TracerProvider, otel.GetTracerProvider()).Tracer(scope, trace.WithSchemaURL(semconv.SchemaURL)),
		propagator: opts.Propagator,
		newTraces:  opts.NewTraces,
		send:       operation{name: "send", kind: trace.SpanKindProducer, jobs: sent.Inst(), seconds: sendTime.Inst()},
		process:    operation{name: "process", kind: trace.SpanKindConsumer, jobs: consumed.Inst(), seconds: processTime.Inst()},
	}
	if m.propagator == nil {
		m.propagator = propagation.TraceContext{}
	}
	return pgwork.Middleware{Enqueue: m.enqueue, Run: m.run}
}

type middleware struct {
	tracer        trace.Tracer
	propagator    propagation.TextMapPropagator
	newTraces     bool
	send, process operation
}

func (m *middleware) enqueue(ctx context.Context, jobs []pgwork.Spec, next pgwork.EnqueueFunc) ([]pgwork.Receipt, error) {
	perTask, task := map[string]int{}, ""
	for _, job := range jobs {
		perTask[job.Task()]++
	}
	if len(perTask) == 1 {
		task = jobs[0].Task()
	}
	labels := m.send.labels(task, "")
	ctx, span := m.tracer.Start(ctx, labels.spanName, labels.span...)
	defer span.End()

	carrier := propagation.MapCarrier{}
	if m.propagator.Inject(ctx, carrier); len(carrier) > 0 {
		jobs = slices.Clone(jobs)
		for key, value := range carrier {
			for i := range jobs {
				jobs[i] = jobs[i].Meta(key, value)
			}
		}
	}

	start := time.Now()
	receipts, err := next(ctx, jobs)
	failure := errorType(err)
	m.send.time(ctx, task, failure, start)
	for task, n := range perTask {
		m.send.count(ctx, task, failure, n)
	}
	if len(jobs) > 1 {
		span.SetAttributes(semconv.MessagingBatchMessageCount(len(jobs)))
	} else if span.IsRecording() && len(receipts) == 1 && receipts[0].ID != 0 {
		span.SetAttributes(messageID(receipts[0].ID), attribute.Bool("pgwork.job.existing", receipts[0].Existing))
	}
	markFailed(span, err, failure)
	return receipts, err
}

func (m *middleware) run(ctx context.Context, jobs []*pgwork.JobInfo, next func(context.Context) error) error {
	task := jobs[0].Task
	ctx, span := m.startRun(ctx, jobs)
	defer span.End()

	start := time.Now()
	err := next(ctx)
	failure, cause := m.countRun(ctx, jobs, err)
	m.process.time(ctx, task, failure, start)
	markFailed(span, cause, failure)
	if snoozed(err) {
		span.SetAttributes(attribute.Bool("pgwork.job.snoozed", true))
	}
	return err
}

// startRun links the span to each job's enqueue. A job that runs alone also takes it as its parent.
func (m *middleware) startRun(ctx context.Context, jobs []*pgwork.JobInfo) (context.Context, trace.Span) {
	labels := m.process.labels(jobs[0].Task, "")
	opts := labels.span
	if trace.SpanContextFromContext(ctx).IsValid() {
		// The span around Work lasts as long as the process, and is no job's parent.
		ctx = trace.ContextWithSpanContext(ctx, trace.SpanContext{})
	}
	for _, job := range jobs {
		if len(job.Meta) == 0 {
			continue
		}
		enqueued := m.propagator.Extract(ctx, propagation.MapCarrier(job.Meta))
		if link := trace.LinkFromContext(enqueued); link.SpanContext.IsValid() {
			opts = append(opts, trace.WithLinks(link))
		}
		if len(jobs) == 1 {
			ctx = enqueued
		}
	}
	if m.newTraces {
		opts = append(opts, trace.WithNewRoot())
	}

	ctx, span := m.tracer.Start(ctx, labels.spanName, opts...)
	if len(jobs) > 1 {
		span.SetAttributes(semconv.MessagingBatchMessageCount(len(jobs)))
	} else if span.IsRecording() {
		span.SetAttributes(messageID(jobs[0].ID), attribute.Int("pgwork.job.attempt", jobs[0].Attempt))
	}
	return ctx, span
}

// countRun counts each job by its own outcome, and returns the first failure among them.
func (m *middleware) countRun(ctx context.Context, jobs []*pgwork.JobInfo, err error) (failure string, cause error) {
	var some map[int64]error
	if err != nil {
		ids := make([]int64, len(jobs))
		for i, job := range jobs {
			ids[i] = job.ID
		}
		some, err = batch.Split[pgwork.BatchError](err, ids)
	}
	if some == nil {
		failure = errorType(err)
		m.process.count(ctx, jobs[0].Task, failure, len(jobs))
		return failure, err
	}
	for _, job := range jobs {
		own := errorType(some[job.ID])
		m.process.count(ctx, job.Task, own, 1)
		if failure == "" {
			failure, cause = own, some[job.ID]
		}
	}
	return failure, cause
}

func messageID(id int64) attribute.KeyValue {
	return semconv.MessagingMessageID(strconv.FormatInt(id, 10))
}
