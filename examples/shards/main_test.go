package main

import (
	"fmt"
	"log"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestEachOrderShipsFromTheServerThatHoldsIt(t *testing.T) {
	require.NoError(t, withShards(t.Context(), 3, nil, func(s shards) error {
		var out strings.Builder
		require.NoError(t, demo(t.Context(), s, log.New(&out, "", 0)))

		var want []string
		for i, q := range s {
			rows, _ := q.Pool().Query(t.Context(), `select tenant from orders`)
			held, err := pgx.CollectRows(rows, pgx.RowTo[string])
			require.NoError(t, err)
			assert.NotEmpty(t, held, "shard %d", i)
			for _, tenant := range held {
				want = append(want, fmt.Sprintf("shard %d ships for %s", i, tenant))
			}
		}
		assert.Len(t, want, len(tenants))
		assert.ElementsMatch(t, want, strings.Split(strings.TrimSpace(out.String()), "\n"))
		return nil
	}))
}
