// Package prometheus tests otelpgwork's metrics as Prometheus scrapes them. It is a module of its own
// to keep Prometheus out of pgwork's go.mod.
package prometheus

import (
	"context"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"github.com/stretchr/testify/require"
	exporter "go.opentelemetry.io/otel/exporters/prometheus"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/otelpgwork"
	"github.com/pgwork/pgwork/pgworktest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

// The names here are those that docs/telemetry.md queries.
func TestPrometheusScrape(t *testing.T) {
	t.Parallel()
	registry := prometheus.NewRegistry()
	reader, err := exporter.New(exporter.WithRegisterer(registry), exporter.WithoutScopeInfo())
	require.NoError(t, err)
	opts := &otelpgwork.Options{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}
	q := pgworktest.Open(t, pgtest.Database(t), &pgwork.Options{Schema: "shop", Middleware: []pgwork.Middleware{otelpgwork.Middleware(opts)}})
	gauges, err := otelpgwork.RegisterGauges(q.Queue, opts)
	require.NoError(t, err)
	scrape := func() string {
		w := httptest.NewRecorder()
		promhttp.HandlerFor(registry, promhttp.HandlerOpts{}).ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/metrics", nil))
		return w.Body.String()
	}

	mail := pgwork.Task[string]{Name: "mail", MaxAttempts: 1}
	q.Run(t, mail.Handler(func(context.Context, *pgwork.Job[string]) error { return context.DeadlineExceeded }), mail.With(""))
	_, err = q.EnqueueMany(t.Context(), q.Pool(), []pgwork.Spec{mail.With(""), mail.With("")})
	require.NoError(t, err)
	q.Advance(t, 1000*time.Second)

	page := scrape()
	for _, want := range []string{
		`pgwork_jobs\{messaging_destination_name="mail",pgwork_job_state="ready",pgwork_schema="shop"\} 2\n`,
		`pgwork_jobs\{.*pgwork_job_state="dead".*\} 1\n`,
		`pgwork_lag_seconds\{messaging_destination_name="mail".*\} 10\d\d\b`,
		`pgwork_workers\{messaging_destination_name="mail".*\} 0\n`,
		`messaging_client_sent_messages_total\{.*\} 3\n`,
		`messaging_client_consumed_messages_total\{error_type="timeout",messaging_destination_name="mail".*\} 1\n`,
		`messaging_process_duration_seconds_bucket\{.*le="1800"\} 1\n`,
	} {
		require.Regexp(t, want, page)
	}
	require.NoError(t, gauges.Unregister())
	require.NotContains(t, scrape(), "pgwork_jobs")
}
