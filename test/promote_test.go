package test

import (
	"context"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestUrgentDelayedJobPassesABacklogThatFellDueBeforeIt(t *testing.T) {
	t.Parallel()
	pool := pgtest.Pool(t, pgtest.Database(t))
	q, err := pgwork.New(pool, nil)
	require.NoError(t, err)
	require.NoError(t, q.Migrate(t.Context()))
	task := pgwork.Task[string]{Name: "mail"}
	specs := slices.Repeat([]pgwork.Spec{task.With("campaign").Delay(time.Microsecond)}, 20_000)
	_, err = q.EnqueueMany(t.Context(), pool, append(specs, task.With("urgent").Priority(-1).Delay(time.Millisecond)))
	require.NoError(t, err)

	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	var ran []string
	require.NoError(t, q.Work(ctx, &pgwork.WorkOptions{Concurrency: 1},
		task.Handler(func(_ context.Context, job *pgwork.Job[string]) error {
			ran = append(ran, job.Payload)
			stop()
			return nil
		})))
	require.Equal(t, "urgent", ran[0])
}
