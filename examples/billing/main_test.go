package main

import (
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestEachCustomerIsBilledOnceForTheirOwnMonth(t *testing.T) {
	var outside services
	var summaries []string
	require.NoError(t, scratch.WithQueue(t.Context(), pgtest.Find, func(q *pgwork.Queue) (err error) {
		summaries, err = run(t.Context(), q, &outside)
		return err
	}))
	month := func(c customer) string {
		zone, err := time.LoadLocation(c.Zone)
		require.NoError(t, err)
		return time.Now().In(zone).Format("2006-01")
	}
	require.Equal(t, []string{
		"kiwi, " + month(customers[0]) + ": 2 of 2 invoices paid, $58.50",
		"poppy, " + month(customers[1]) + ": 2 of 3 invoices paid, $61.00",
	}, summaries)
	require.Equal(t, 5, outside.mailCalls, "one receipt is retried")
	require.Equal(t, 4, outside.charges, "and its card isn't charged again")
}
