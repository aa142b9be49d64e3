package peers

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/riverqueue/river"
	"github.com/riverqueue/river/riverdriver/riverpgxv5"
	"github.com/riverqueue/river/rivermigrate"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/importer"
)

type riverArgs struct {
	kind string
	N    int64 `json:"n"`
}

func (a riverArgs) Kind() string { return a.kind }

// startRiver works the default queue. What a job does depends on its kind.
func startRiver(d *database, schema string) (insert func(kind string, opts river.InsertOpts)) {
	t, driver, quiet := d.t, riverpgxv5.New(d.pool), slog.New(slog.DiscardHandler)
	migrator, err := rivermigrate.New(driver, &rivermigrate.Config{Logger: quiet, Schema: schema})
	require.NoError(t, err)
	_, err = migrator.Migrate(d.ctx, rivermigrate.DirectionUp, nil)
	require.NoError(t, err)

	workers := river.NewWorkers()
	for _, kind := range []string{"done", "flaky", "doomed", "cancelled", "snoozed", "slow"} {
		river.AddWorkerArgs(workers, riverArgs{kind: kind}, riverWorker{})
	}
	client, err := river.NewClient(driver, &river.Config{
		Logger: quiet, Schema: schema, Workers: workers, SkipUnknownJobCheck: true,
		FetchCooldown: time.Millisecond, FetchPollInterval: 10 * time.Millisecond,
		Queues: map[string]river.QueueConfig{river.QueueDefault: {MaxWorkers: 10}},
	})
	require.NoError(t, err)
	require.NoError(t, client.Start(d.ctx))
	t.Cleanup(func() { <-client.Stopped() })
	return func(kind string, opts river.InsertOpts) {
		_, err := client.Insert(d.ctx, riverArgs{kind, 1<<53 + 1}, &opts)
		require.NoError(t, err)
	}
}

type riverWorker struct {
	river.WorkerDefaults[riverArgs]
}

func (riverWorker) Work(ctx context.Context, job *river.Job[riverArgs]) error {
	switch job.Kind {
	case "flaky", "doomed":
		return fmt.Errorf("failure %d %s", job.Attempt, strings.Repeat("é", 5000*(job.Attempt%2)))
	case "cancelled":
		return river.JobCancel(errors.New("no"))
	case "snoozed":
		return river.JobSnooze(time.Hour)
	case "slow":
		<-ctx.Done()
	}
	return nil
}

func (riverWorker) NextRetry(job *river.Job[riverArgs]) time.Time {
	if job.Attempt < 12 {
		return time.Now().Add(10 * time.Millisecond)
	}
	return time.Now().Add(time.Hour)
}

func TestImportFromRiver(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	insert := startRiver(d, "")
	for _, kind := range []string{"done", "cancelled", "snoozed", "slow"} {
		insert(kind, river.InsertOpts{})
	}
	insert("flaky", river.InsertOpts{MaxAttempts: 13})
	insert("doomed", river.InsertOpts{MaxAttempts: 1})
	insert("held", river.InsertOpts{Pending: true})
	at := time.Date(2100, 1, 1, 0, 0, 0, 0, time.UTC)
	insert("full", river.InsertOpts{
		Queue: "mail", Priority: 3, MaxAttempts: 7, ScheduledAt: at, Tags: []string{"vip"},
		Metadata: []byte(`{"trace": "abc", "nested": {"n": 1}, "river:log": "noise"}`), UniqueOpts: river.UniqueOpts{ByArgs: true},
	})
	insert("waiting", river.InsertOpts{Queue: "unworked"})
	const states = `array_agg(state::text order by id)`
	d.await(`select ` + states + ` = '{completed,cancelled,scheduled,running,retryable,discarded,pending,scheduled,available}'
		and max(attempt) = 12 from river_job`)
	key := query[string](d, `select encode(unique_key, 'hex') from river_job where kind = 'full'`)

	plan := d.plan(importer.River(""))
	assert.Equal(t, map[string]int{"running": 1, "pending": 1}, plan.Staying)
	assert.Equal(t, importer.Result{Moved: map[string]int{"snoozed": 1, "flaky": 1, "full": 1, "waiting": 1}}, d.run(plan))
	assert.Equal(t, []string{"completed", "cancelled", "running", "discarded", "pending"}, query[[]string](d, `select `+states+` from river_job`))

	full := d.only("full")
	assert.True(t, at.Equal(full.RunAt))
	assert.Equal(t, []int{2, 7}, []int{full.Priority, full.MaxAttempts})
	assert.Equal(t, []string{"mail", key}, []string{full.Group, full.Key})
	assert.Equal(t, map[string]string{"vip": "true", "trace": "abc", "nested": `{"n": 1}`}, full.Meta)

	snoozed := d.only("snoozed")
	assert.Equal(t, pgwork.StateScheduled, snoozed.State)
	assert.Equal(t, []int{0, 0, 0}, []int{snoozed.Attempt, snoozed.Priority, len(snoozed.Meta)})
	assert.Empty(t, snoozed.Group)

	flaky := d.only("flaky")
	assert.Equal(t, "failure 12 ", flaky.LastError)
	require.Len(t, flaky.Errors, 10)
	assert.Equal(t, 3, flaky.Errors[0].Attempt)
	assert.LessOrEqual(t, len(flaky.Errors[0].Error), 8<<10)

	// It has one attempt left.
	d.exec(`update pgwork.job set run_at = now(), due_at = now() where id = $1`, flaky.ID)
	var attempts []int
	fail := pgwork.Task[riverArgs]{Name: "flaky"}.Handler(func(_ context.Context, job *pgwork.Job[riverArgs]) error {
		assert.EqualValues(t, 1<<53+1, job.Payload.N)
		attempts = append(attempts, job.Attempt)
		return errors.New("again")
	})
	require.NoError(t, d.WorkUntilIdle(d.ctx, nil, fail))
	assert.Equal(t, []int{13}, attempts)
	assert.Equal(t, pgwork.StateDead, d.only("flaky").State)
}

func TestImportFromRiverInASchema(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	d.exec(`create schema jobs`)
	startRiver(d, "jobs")("waiting", river.InsertOpts{Queue: "unworked"})

	_, err := importer.NewPlan(d.ctx, d.Queue, importer.River(""))
	assert.ErrorContains(t, err, "River's table river_job is not in this database")
	unmigrated, err := pgwork.New(d.pool, &pgwork.Options{Schema: "absent"})
	require.NoError(t, err)
	_, err = importer.NewPlan(d.ctx, unmigrated, importer.River("jobs"))
	assert.ErrorIs(t, err, pgwork.ErrSchema)

	assert.Equal(t, map[string]int{"waiting": 1}, d.run(d.plan(importer.River("jobs"))).Moved)
}

func TestImportLeavesWhatRiverProsPendingJobsWaitFor(t *testing.T) {
	t.Parallel()
	d := newDatabase(t)
	insert := startRiver(d, "")
	for _, job := range []struct {
		kind, metadata string
		pending        bool
	}{
		{"first", `{"workflow_id": "w1", "task": "a"}`, false},
		{"second", `{"workflow_id": "w1", "task": "b", "deps": ["a"]}`, true},
		{"last", `{"workflow_id": "w2", "task": "b", "deps": ["a"]}`, false},
		{"head", `{"seq_key": "s1"}`, false},
		{"behind", `{"seq_key": "s1"}`, true},
		{"alone", `{"seq_key": "s2"}`, false},
		{"plain", `{}`, false},
	} {
		insert(job.kind, river.InsertOpts{Queue: "unworked", Metadata: []byte(job.metadata), Pending: job.pending})
	}
	plan := d.plan(importer.River(""))
	assert.Equal(t, map[string]int{
		"pending": 2, "in a workflow with pending jobs, which River would cancel": 1, "in a sequence with pending jobs, which wait for it": 1,
	}, plan.Staying)
	assert.Equal(t, map[string]int{"last": 1, "alone": 1, "plain": 1}, d.run(plan).Moved)
}
