package otelpgwork

import (
	"context"
	"slices"
	"strings"
	"sync"
	"time"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"
)

var system = semconv.MessagingSystemNameKey.String("pgwork")

// operation is "send" or "process", with its instruments.
type operation struct {
	name    string
	kind    trace.SpanKind
	jobs    metric.Int64Counter
	seconds metric.Float64Histogram
	cache   sync.Map // from labelKey to *labels
}

// labelKey has no task for an enqueue of several, and no failure for a success.
type labelKey struct{ task, failure string }

// labels are built once, because building an attribute set costs more than recording with it.
// Their slices have no spare capacity, so appending to one copies it.
type labels struct {
	spanName string
	span     []trace.SpanStartOption
	add      []metric.AddOption
	record   []metric.RecordOption
}

func (o *operation) labels(task, failure string) *labels {
	if cached, ok := o.cache.Load(labelKey{task, failure}); ok {
		return cached.(*labels)
	}
	name := strings.ToValidUTF8(task, "\uFFFD") // exporters refuse anything else
	attrs := []attribute.KeyValue{system, semconv.MessagingOperationName(o.name), semconv.MessagingOperationTypeKey.String(o.name)}
	if task != "" {
		attrs = append(attrs, semconv.MessagingDestinationName(name))
	}
	if failure != "" {
		attrs = append(attrs, semconv.ErrorTypeKey.String(failure))
	}
	set := metric.WithAttributes(attrs...)
	l := &labels{
		spanName: strings.TrimSpace(o.name + " " + name),
		span:     []trace.SpanStartOption{trace.WithSpanKind(o.kind), trace.WithAttributes(slices.Clip(attrs)...)},
		add:      []metric.AddOption{set},
		record:   []metric.RecordOption{set},
	}
	o.cache.Store(labelKey{task, failure}, l)
	return l
}

func (o *operation) count(ctx context.Context, task, failure string, jobs int) {
	o.jobs.Add(ctx, int64(jobs), o.labels(task, failure).add...)
}

func (o *operation) time(ctx context.Context, task, failure string, start time.Time) {
	o.seconds.Record(ctx, time.Since(start).Seconds(), o.labels(task, failure).record...)
}
