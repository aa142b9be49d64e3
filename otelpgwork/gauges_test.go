package otelpgwork_test

import (
	"testing"

	"github.com/stretchr/testify/require"
	sdkmetric "go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/otelpgwork"
)

func TestUnreadableStatsCostNoOtherMetric(t *testing.T) {
	t.Parallel()
	reader := sdkmetric.NewManualReader()
	opts := &otelpgwork.Options{MeterProvider: sdkmetric.NewMeterProvider(sdkmetric.WithReader(reader))}
	q, err := pgwork.New(pgtest.Pool(t, pgtest.Database(t)), &pgwork.Options{Middleware: []pgwork.Middleware{otelpgwork.Middleware(opts)}})
	require.NoError(t, err)
	_, err = otelpgwork.RegisterGauges(q, opts)
	require.NoError(t, err)
	_, err = q.Enqueue(t.Context(), q.Pool(), mail.With(""))
	require.ErrorIs(t, err, pgwork.ErrSchema)

	var all metricdata.ResourceMetrics
	require.NoError(t, reader.Collect(t.Context(), &all))
	require.Len(t, all.ScopeMetrics[0].Metrics, 2, "the failed send's count and time")
}
