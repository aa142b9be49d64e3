package crontab_test

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestMain(m *testing.M) { pgtest.Main(m) }

func TestAJobCarriesItsTickInThePayload(t *testing.T) {
	t.Parallel()
	type payload struct {
		Account int64
		Cron    struct {
			TS         time.Time
			Backfilled *bool
		} `json:"_cron"`
	}
	schedule := parseOne(t, "* * * * * sync ?max=3&priority=-2&queue=accounts&jobKey=k {account: 9007199254740993}")
	schedule.Cron = "@every 1s"

	ctx, stop := context.WithTimeout(t.Context(), time.Minute)
	defer stop()
	q, err := pgwork.New(pgtest.Pool(t, pgtest.Database(t)), nil)
	require.NoError(t, err)
	require.NoError(t, q.Migrate(ctx))

	jobs := make(chan *pgwork.Job[payload], 1)
	handler := pgwork.Task[payload]{Name: "sync"}.Handler(func(_ context.Context, job *pgwork.Job[payload]) error {
		select {
		case jobs <- job:
		default:
		}
		stop()
		return nil
	})
	require.NoError(t, q.Work(ctx, &pgwork.WorkOptions{Schedules: []pgwork.Schedule{schedule}}, handler))

	require.Len(t, jobs, 1)
	job := <-jobs
	assert.Equal(t, int64(9007199254740993), job.Payload.Account)
	assert.False(t, job.Tick.IsZero())
	assert.WithinDuration(t, job.Tick, job.Payload.Cron.TS, 0)
	assert.NotNil(t, job.Payload.Cron.Backfilled)
	assert.Equal(t, 3, job.MaxAttempts)
	assert.Equal(t, -2, job.Priority)
	assert.Equal(t, "accounts", job.Lane)
	assert.Equal(t, "k", job.Key)
}
