package main

import (
	"context"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/examples/internal/scratch"
)

func TestMain(m *testing.M) {
	if os.Getenv("OUTBOX_DOOMED_RELAY") == "" {
		m.Run()
		return
	}
	// This relay is killed at the worst moment: Redis has a batch, and PostgreSQL doesn't know.
	scratch.Main(func(ctx context.Context) error {
		q, err := scratch.Open(ctx, os.Args[1])
		if err != nil {
			return err
		}
		send := relay(connect(os.Args[2]))
		return q.Work(ctx, &pgwork.WorkOptions{Concurrency: 1, Lease: 2 * time.Second},
			publish.BatchHandler(100, func(ctx context.Context, jobs []*pgwork.Job[orderPlaced]) error {
				if err := send(ctx, jobs); err != nil {
					return err
				}
				return syscall.Kill(os.Getpid(), syscall.SIGKILL)
			}))
	})
}

func TestNothingIsLostWhenTheRelayAndRedisAreKilled(t *testing.T) {
	ctx := t.Context()
	require.NoError(t, withServers(ctx, func(q *pgwork.Queue, server *redisServer, r *reader) error {
		count := func(query string) (n int) {
			require.NoError(t, q.Pool().QueryRow(ctx, "select count(*) from "+query).Scan(&n))
			return n
		}
		send := publish.BatchHandler(batchSize, relay(r.client))

		// These are in Redis alone when it is killed.
		require.NoError(t, placeOrders(ctx, q, 200))
		require.NoError(t, q.WorkUntilIdle(ctx, nil, send))
		require.Zero(t, count("pgwork.jobs"))

		require.NoError(t, placeOrders(ctx, q, 200))
		doomed := exec.CommandContext(ctx, os.Args[0], q.Pool().Config().ConnString(), server.socket())
		doomed.Env, doomed.Stderr = append(os.Environ(), "OUTBOX_DOOMED_RELAY=1"), t.Output()
		require.ErrorContains(t, doomed.Run(), "killed")

		server.kill()
		working, stop := context.WithCancel(ctx)
		defer stop()
		require.NoError(t, q.Work(working, nil, publish.BatchHandler(batchSize, func(ctx context.Context, jobs []*pgwork.Job[orderPlaced]) error {
			stop()
			return relay(r.client)(ctx, jobs)
		})))
		require.Positive(t, count("pgwork.jobs where last_error is not null"))
		require.NoError(t, server.start(ctx))

		require.NoError(t, deliver(ctx, q, r, 400))
		for count("pgwork.jobs") > 0 { // the killed relay's batch returns when its lease ends
			require.NoError(t, q.WorkUntilIdle(ctx, nil, send))
			time.Sleep(100 * time.Millisecond)
		}
		require.NoError(t, r.read(ctx, ">"))
		assert.Positive(t, r.repeats)
		assert.Equal(t, 400, count("received"))
		assert.Zero(t, count("orders o where not exists (select from received where (event->>'Order')::bigint = o.id)"))
		return nil
	}))
}

// BenchmarkOutbox times staged events until the reader has stored them: go test -bench . -benchtime 200000x
func BenchmarkOutbox(b *testing.B) {
	require.NoError(b, withServers(b.Context(), func(q *pgwork.Queue, _ *redisServer, r *reader) error {
		for left := b.N; left > 0; left -= 10_000 {
			require.NoError(b, placeOrders(b.Context(), q, min(left, 10_000)))
		}
		b.ResetTimer()
		err := deliver(b.Context(), q, r, b.N)
		b.StopTimer()
		b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "events/s")
		return err
	}))
}
