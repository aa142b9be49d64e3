package admin_test

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/internal/bigqueue"
)

func TestStats(t *testing.T) {
	f := setup(t)
	assert.Empty(t, must(f.Stats(f.ctx))(t))
	f.addMany(3, mail.With(""))
	dead := f.add(mail.With("die"))
	f.add(mail.With("fail"))
	f.drain()
	f.hold(slow.With(""))
	f.add(resize.With("").After(dead))
	f.add(resize.With("").Delay(time.Microsecond))
	f.add(resize.With(""))
	f.add(resize.With("").Priority(9))
	f.exec("update " + quotedSchema + ".job set due_at = now() - interval '1 hour' where priority = 9")
	require.NoError(t, f.Pause(f.ctx, "idle"))

	stats := must(f.Stats(f.ctx))(t)
	counts := map[string]map[pgwork.State]int64{}
	for _, task := range stats {
		counts[task.Task] = map[pgwork.State]int64{}
		assert.Len(t, task.Counts, len(admin.States()))
		for state, tally := range task.Counts {
			assert.False(t, tally.Estimate)
			if tally.N > 0 {
				counts[task.Task][state] = tally.N
			}
		}
	}
	require.Equal(t, map[string]map[pgwork.State]int64{
		"idle": {}, "mail": {"succeeded": 3, "dead": 1, "scheduled": 1}, "resize": {"blocked": 1, "ready": 3}, "slow": {"running": 1},
	}, counts)
	idle, mail, resize, slow := stats[0], stats[1], stats[2], stats[3]
	assert.Equal(t, []bool{true, false}, []bool{idle.Paused, mail.Paused})
	assert.Equal(t, []int64{3, 2}, []int64{mail.Succeeded, mail.Failed})
	assert.Positive(t, mail.PerSecond)
	assert.Equal(t, []int{0, 1}, []int{mail.Workers, slow.Workers})
	assert.InDelta(t, 60, resize.OldestReady.Minutes(), 5)
	assert.Zero(t, slow.OldestReady)

	for task, want := range map[string]admin.Minute{"": {Succeeded: 3, Failed: 2}, "mail": {Succeeded: 3, Failed: 2}, "resize": {}} {
		history := must(f.History(f.ctx, task, time.Hour))(t)
		require.Len(t, history, 60)
		assert.Equal(t, 59*time.Minute, history[59].Start.Sub(history[0].Start))
		var sum admin.Minute
		for _, minute := range history {
			sum.Succeeded, sum.Failed = sum.Succeeded+minute.Succeeded, sum.Failed+minute.Failed
		}
		assert.Equal(t, want, sum, task)
	}
}

func TestStatsOfABigQueueSayWhatTheyEstimate(t *testing.T) {
	f := setup(t)
	require.NoError(t, bigqueue.Fill(f.ctx, f.q, 200_000))
	f.add(pgwork.Task[string]{Name: "task_0"}.With("").Priority(9)) // starved, and last in its index
	f.exec("update " + quotedSchema + ".job set due_at = now() - interval '9 days' where priority = 9")

	stats := must(f.Stats(f.ctx))(t)
	require.Len(t, stats, 20)
	total := map[pgwork.State]admin.Tally{}
	for _, task := range stats {
		for state, tally := range task.Counts {
			total[state] = total[state].Add(tally)
		}
	}
	assert.Equal(t, admin.Tally{N: 2000}, total[pgwork.StateDead])
	assert.Equal(t, admin.Tally{N: 1000}, total[pgwork.StateRunning])
	for state, want := range map[pgwork.State]int{pgwork.StateReady: 59_001, pgwork.StateSucceeded: 97_900} {
		assert.True(t, total[state].Estimate, state)
		assert.InEpsilon(t, want, total[state].N, 0.15, state)
	}
	assert.InDelta(t, 9*24, stats[0].OldestReady.Hours(), 1)
}
