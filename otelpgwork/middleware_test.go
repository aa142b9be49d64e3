package otelpgwork_test

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/baggage"
	"go.opentelemetry.io/otel/codes"
	"go.opentelemetry.io/otel/propagation"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
	"go.opentelemetry.io/otel/trace"
	"go.opentelemetry.io/otel/trace/noop"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/otelpgwork"
	"github.com/pgwork/pgwork/pgworktest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

type job = pgwork.Job[string]

var (
	mail    = pgwork.Task[string]{Name: "mail", MaxAttempts: 1}
	audit   = pgwork.Task[string]{Name: "audit"}
	succeed = mail.Handler(func(context.Context, *job) error { return nil })
)

type fixture struct {
	*pgworktest.Queue
	spans  *tracetest.SpanRecorder
	reader *sdkmetric.ManualReader
	tracer trace.Tracer
}

func setUp(t *testing.T, opts otelpgwork.Options) fixture {
	t.Parallel()
	f := fixture{spans: tracetest.NewSpanRecorder(), reader: sdkmetric.NewManualReader()}
	opts.TracerProvider = sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(f.spans))
	opts.MeterProvider = sdkmetric.NewMeterProvider(sdkmetric.WithReader(f.reader))
	f.tracer = opts.TracerProvider.Tracer("test")
	f.Queue = pgworktest.Open(t, pgtest.Database(t), &pgwork.Options{Middleware: []pgwork.Middleware{otelpgwork.Middleware(&opts)}})
	return f
}

func (f fixture) enqueue(ctx context.Context, t *testing.T, jobs ...pgwork.Spec) {
	t.Helper()
	_, err := f.EnqueueMany(ctx, f.Pool(), jobs)
	require.NoError(t, err)
}

func (f fixture) span(t *testing.T, name string) sdktrace.ReadOnlySpan {
	t.Helper()
	for _, span := range f.spans.Ended() {
		if span.Name() == name {
			return span
		}
	}
	require.FailNow(t, "no such span", name)
	return nil
}

// counts returns a counter's values, or a histogram's counts, by "task/error type".
func (f fixture) counts(t *testing.T, name string) map[string]int64 {
	var all metricdata.ResourceMetrics
	require.NoError(t, f.reader.Collect(t.Context(), &all))
	counts := map[string]int64{}
	add := func(set attribute.Set, n int64) {
		task, _ := set.Value("messaging.destination.name")
		failure, _ := set.Value("error.type")
		counts[task.AsString()+"/"+failure.AsString()] += n
	}
	for _, m := range all.ScopeMetrics[0].Metrics {
		if sum, ok := m.Data.(metricdata.Sum[int64]); ok && m.Name == name {
			for _, p := range sum.DataPoints {
				add(p.Attributes, p.Value)
			}
		} else if histogram, ok := m.Data.(metricdata.Histogram[float64]); ok && m.Name == name {
			for _, p := range histogram.DataPoints {
				add(p.Attributes, int64(p.Count))
			}
		}
	}
	return counts
}

func TestOneTraceFromRequestToFollowUp(t *testing.T) {
	f := setUp(t, otelpgwork.Options{})
	ctx, request := f.tracer.Start(t.Context(), "request")
	f.enqueue(ctx, t, mail.With("secret"))
	f.Drain(t, mail.Handler(func(ctx context.Context, j *job) error {
		_, span := f.tracer.Start(ctx, "smtp")
		span.End()
		j.Then(audit.With(""))
		return nil
	}), audit.Handler(func(context.Context, *job) error { return nil }))

	for child, parent := range map[string]string{"process mail": "send mail", "smtp": "process mail", "send audit": "process mail", "process audit": "send audit"} {
		require.Equal(t, f.span(t, parent).SpanContext().SpanID(), f.span(t, child).Parent().SpanID(), child)
		require.Equal(t, request.SpanContext().TraceID(), f.span(t, child).SpanContext().TraceID(), child)
	}
	require.Equal(t, trace.SpanKindProducer, f.span(t, "send mail").SpanKind())
	require.Equal(t, trace.SpanKindConsumer, f.span(t, "process mail").SpanKind())
	require.ElementsMatch(t, []attribute.KeyValue{
		attribute.String("messaging.system.name", "pgwork"), attribute.String("messaging.destination.name", "mail"),
		attribute.String("messaging.operation.name", "process"), attribute.String("messaging.operation.type", "process"),
		attribute.String("messaging.message.id", "1"), attribute.Int("pgwork.job.attempt", 1),
	}, f.span(t, "process mail").Attributes())
}

func TestNewTracesLinkToTheEnqueue(t *testing.T) {
	f := setUp(t, otelpgwork.Options{NewTraces: true})
	f.Run(t, succeed, mail.With(""))
	send, process := f.span(t, "send mail").SpanContext(), f.span(t, "process mail")
	require.NotEqual(t, send.TraceID(), process.SpanContext().TraceID())
	require.Equal(t, send.SpanID(), process.Links()[0].SpanContext.SpanID())
}

func TestAJobWithABrokenTraceStartsItsOwn(t *testing.T) {
	f := setUp(t, otelpgwork.Options{})
	plain, err := pgwork.New(f.Pool(), &pgwork.Options{Schema: f.Schema()})
	require.NoError(t, err)
	_, err = plain.Enqueue(t.Context(), f.Pool(), mail.With("").Meta("traceparent", "nonsense"))
	require.NoError(t, err)
	ctx, _ := f.tracer.Start(t.Context(), "main")
	require.NoError(t, f.WorkUntilIdle(ctx, nil, succeed))
	require.False(t, f.span(t, "process mail").Parent().IsValid())
	require.Empty(t, f.span(t, "process mail").Links())
}

func TestBaggageTravelsOnlyIfAsked(t *testing.T) {
	for want, propagator := range map[string]propagation.TextMapPropagator{"": nil, "7": propagation.Baggage{}} {
		t.Run(want, func(t *testing.T) {
			f := setUp(t, otelpgwork.Options{Propagator: propagator})
			bag, err := baggage.Parse("tenant=7")
			require.NoError(t, err)
			f.enqueue(baggage.ContextWithBaggage(t.Context(), bag), t, mail.With(""))
			got := "never ran"
			f.Drain(t, mail.Handler(func(ctx context.Context, _ *job) error {
				got = baggage.FromContext(ctx).Member("tenant").Value()
				return nil
			}))
			require.Equal(t, want, got)
		})
	}
}

func TestOutcomesAreCountedByKind(t *testing.T) {
	f := setUp(t, otelpgwork.Options{})
	outcomes := map[string]error{
		"ok": nil, "snooze": pgwork.Snooze(time.Hour), "fail": errors.New("boom\xff"),
		"permanent": pgwork.Permanent(errors.New("no")), "timeout": fmt.Errorf("dial: %w", context.DeadlineExceeded),
	}
	for name := range outcomes {
		f.enqueue(t.Context(), t, mail.With(name))
	}
	_, err := f.Enqueue(t.Context(), f.Pool(), mail.With("").MaxAttempts(0))
	require.ErrorIs(t, err, pgwork.ErrInvalid)
	f.Drain(t, mail.Handler(func(_ context.Context, j *job) error { return outcomes[j.Payload] }))

	sends := map[string]int64{"mail/": 5, "mail/invalid": 1}
	require.Equal(t, sends, f.counts(t, "messaging.client.sent.messages"))
	require.Equal(t, sends, f.counts(t, "messaging.client.operation.duration"))
	runs := map[string]int64{"mail/": 2, "mail/_OTHER": 1, "mail/permanent": 1, "mail/timeout": 1}
	require.Equal(t, runs, f.counts(t, "messaging.client.consumed.messages"))
	require.Equal(t, runs, f.counts(t, "messaging.process.duration"))

	var failures []string
	for _, span := range f.spans.Ended() {
		if span.Name() == "process mail" && span.Status().Code == codes.Error {
			failures = append(failures, span.Status().Description)
		}
	}
	require.Len(t, failures, 3)
	require.Contains(t, failures, "boom\uFFFD")
}

func TestBatches(t *testing.T) {
	f := setUp(t, otelpgwork.Options{})
	specs := []pgwork.Spec{mail.With("a"), mail.With("b"), mail.With("c"), audit.With("")}
	f.enqueue(t.Context(), t, specs...)
	require.Equal(t, mail.With("a"), specs[0], "the caller's slice is left alone")
	f.Drain(t, mail.BatchHandler(10, func(_ context.Context, jobs []*job) error {
		return pgwork.BatchError{jobs[1].ID: errors.New("boom")}
	}))

	require.Equal(t, map[string]int64{"mail/": 3, "audit/": 1}, f.counts(t, "messaging.client.sent.messages"))
	require.Equal(t, map[string]int64{"mail/": 2, "mail/_OTHER": 1}, f.counts(t, "messaging.client.consumed.messages"))
	require.Contains(t, f.span(t, "send").Attributes(), attribute.Int("messaging.batch.message_count", 4))
	process := f.span(t, "process mail")
	require.Len(t, process.Links(), 3)
	require.False(t, process.Parent().IsValid())
	require.Equal(t, "boom", process.Status().Description)
}

func TestAnErrorJoinedToABatchErrorCountsAgainstEveryJob(t *testing.T) {
	f := setUp(t, otelpgwork.Options{})
	f.enqueue(t.Context(), t, mail.With("a"), mail.With("b"))
	f.Drain(t, mail.BatchHandler(10, func(context.Context, []*job) error {
		return errors.Join(pgwork.BatchError{}, errors.New("commit failed"))
	}))
	require.Equal(t, map[string]int64{"mail/_OTHER": 2}, f.counts(t, "messaging.client.consumed.messages"))
}

func TestNilOptionsUseTheGlobalProviders(t *testing.T) {
	f := fixture{spans: tracetest.NewSpanRecorder(), reader: sdkmetric.NewManualReader()}
	otel.SetTracerProvider(noop.NewTracerProvider())
	untraced := pgworktest.Open(t, pgtest.Database(t), &pgwork.Options{Middleware: []pgwork.Middleware{otelpgwork.Middleware(nil)}})
	require.Empty(t, untraced.Run(t, succeed, mail.With("")).Meta, "without a trace nothing is stored")

	otel.SetTracerProvider(sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(f.spans)))
	otel.SetMeterProvider(sdkmetric.NewMeterProvider(sdkmetric.WithReader(f.reader)))
	traced := pgworktest.New(t, untraced.Pool(), &pgwork.Options{Middleware: []pgwork.Middleware{otelpgwork.Middleware(nil)}})
	require.Contains(t, traced.Run(t, succeed, mail.With("")).Meta, "traceparent")
	require.True(t, f.span(t, "process mail").Parent().IsValid())
	require.Equal(t, map[string]int64{"mail/": 1}, f.counts(t, "messaging.process.duration"))
}

// BenchmarkRun is what the middleware adds to a job, up to the exporter.
func BenchmarkRun(b *testing.B) {
	meters := sdkmetric.NewMeterProvider(sdkmetric.WithReader(sdkmetric.NewManualReader()))
	for _, c := range []struct {
		name   string
		traces trace.TracerProvider
		meta   map[string]string
	}{
		{"metrics", noop.NewTracerProvider(), nil},
		{"metrics+traces", sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(sdktrace.NewBatchSpanProcessor(tracetest.NewNoopExporter()))),
			map[string]string{"traceparent": "00-0123456789abcdef0123456789abcdef-0123456789abcdef-01"}},
	} {
		b.Run(c.name, func(b *testing.B) {
			run := otelpgwork.Middleware(&otelpgwork.Options{TracerProvider: c.traces, MeterProvider: meters}).Run
			jobs := []*pgwork.JobInfo{{ID: 1234567, Task: "mail", Attempt: 1, Meta: c.meta}}
			b.ReportAllocs()
			for b.Loop() {
				_ = run(b.Context(), jobs, func(context.Context) error { return nil })
			}
		})
	}
}
