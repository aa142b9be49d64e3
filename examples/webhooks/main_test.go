package main

import (
	"net/http"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestDeliveriesAreOrderedFairAndPolite(t *testing.T) {
	var requests []request
	require.NoError(t, scratch.WithQueue(t.Context(), pgtest.Find, func(q *pgwork.Queue) (err error) {
		requests, err = run(t.Context(), q)
		return err
	}))
	require.Len(t, requests, len(backlog())+len(refusals))

	accepted := map[[2]string]int{}
	byCustomer := map[string][]request{}
	for _, r := range requests {
		endpoint := [2]string{r.Customer, r.Endpoint}
		require.Equal(t, accepted[endpoint]+1, r.Number, "the order of %s", endpoint)
		if r.status == http.StatusOK {
			accepted[endpoint]++
		}
		byCustomer[r.Customer] = append(byCustomer[r.Customer], r)
	}

	big, touchy := byCustomer["big"], byCustomer["touchy"]
	assert.Less(t, slices.Index(requests, byCustomer["small"][2]), slices.Index(requests, big[len(big)/2]), "the flood delays nobody")
	// Three windows lie between the first claim and the last, and a request trails its claim.
	assert.Greater(t, big[len(big)-1].at.Sub(big[0].at), 2*perCustomer.Per)
	require.Equal(t, http.StatusTooManyRequests, touchy[1].status)
	assert.GreaterOrEqual(t, touchy[2].at.Sub(touchy[1].at), 2*time.Second)
}

func TestRetryAfter(t *testing.T) {
	for header, want := range map[string]time.Duration{"7": 7 * time.Second, "": time.Second, "-1": time.Second, "999999": time.Hour} {
		assert.Equal(t, want, retryAfter(header), header)
	}
	assert.InDelta(t, 10, retryAfter(time.Now().Add(10*time.Minute).UTC().Format(http.TimeFormat)).Minutes(), 1)
}
