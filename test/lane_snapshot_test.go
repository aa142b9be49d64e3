package test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
)

func (f *fixture) openSnapshot() {
	f.t.Helper()
	_, err := f.begin().Exec(f.ctx, `set transaction isolation level repeatable read; select from pgwork.job`)
	require.NoError(f.t, err)
}

func TestLanesCostTheSameHoweverLongASnapshotIsOpen(t *testing.T) {
	t.Parallel()
	f := newMeteredFixture(t)
	f.openSnapshot()
	handler, _, ran := stalling(taskA)
	f.start(neverPolling, handler).listening()
	// pass returns the buffers for each job, outside looks. It enqueues so many at a time.
	pass := func(jobs, together int) (buffers int) {
		cost := f.meter(func() {
			for range jobs / together {
				f.addAll(specs(0, together, func(name string) pgwork.Spec { return taskA.With(0).Lane(name[len(name)-1:]) })...)
				for range together {
					receive(t, ran)
				}
			}
		})
		return (cost["settle_jobs"].Buffers + cost["advance_and_tell"].Buffers) / jobs
	}
	backlog, trickle := pass(2000, 2000), pass(500, 10)
	assert.Less(t, pass(20_000, 20_000), backlog*2)
	assert.Less(t, pass(500, 10), trickle*3)
	assert.Less(t, backlog, 100)
}

func TestLaneCursorSkipsNoJobThatComesLate(t *testing.T) {
	t.Parallel()
	f := newMeteredFixture(t) // on a server of its own, where no other test has a transaction open
	f.openSnapshot()
	handler, _, ran := stalling(taskA)
	f.start(neverPolling, handler).listening()
	inLane := func(n int) pgwork.Spec { return taskA.With(n).Lane("lane") }
	passMany := func() {
		for i := range 150 {
			f.add(inLane(i))
			require.Equal(t, i, receive(t, ran).Payload)
		}
		f.awaitSQL(`select waiting_from > 1 from pgwork.lane_cursor`)
	}
	parent := f.add(taskB.With(0))
	f.add(inLane(1000).After(parent))
	passMany()
	late := f.begin()
	f.addIn(late, inLane(1001))
	passMany()
	require.NoError(t, late.Commit(f.ctx))
	f.add(inLane(1002))
	passFirst := []int{receive(t, ran).Payload, receive(t, ran).Payload}
	require.Equal(t, []int{1001, 1002}, passFirst)
	passMany()
	f.drain(pgwork.WorkOptions{}, succeeding(taskB))
	require.Equal(t, 1000, receive(t, ran).Payload, "a child joins at the place of its id")

	f.exec(`update pgwork.lane_cursor set changed_at = changed_at - interval '2 minutes'`)
	f.drain(pgwork.WorkOptions{}, succeeding(taskB))
	require.Zero(t, queryOne[int](f, `select count(*) from pgwork.lane_cursor where changed_at < now() - '1 minute'::interval`))
}
