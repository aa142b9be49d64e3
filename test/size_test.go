package test

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/internal/store"
)

const payloadLimit = 16 << 20

// sizedName is n bytes of two-byte letters that don't compress, as the worst case for an index.
func sizedName(n int) string {
	var name strings.Builder
	for x := uint32(1); name.Len() < n-1; x = x*1664525 + 1013904223 {
		name.WriteRune(rune(0x100 + x>>16%0x600))
	}
	return name.String() + strings.Repeat("x", n%2)
}

// sizedString is n bytes long as JSON.
func sizedString(n int) string { return strings.Repeat("x", n-2) }

func TestLimitsFromGo(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	task := pgwork.Task[int]{Name: "t"}
	job := task.With(1)
	type use func(db pgwork.DB, past int) error // past is 0 at the limit, and 1 beyond it
	enqueue := func(spec func(past int) pgwork.Spec) use {
		return func(db pgwork.DB, past int) error {
			_, err := f.Enqueue(f.ctx, db, spec(past))
			return err
		}
	}
	for what, use := range map[string]use{
		"task":     enqueue(func(past int) pgwork.Spec { return pgwork.Task[int]{Name: sizedName(512 + past)}.With(1) }),
		"lane":     enqueue(func(past int) pgwork.Spec { return job.Lane(sizedName(512 + past)) }),
		"group":    enqueue(func(past int) pgwork.Spec { return job.Group(sizedName(512 + past)) }),
		"key":      enqueue(func(past int) pgwork.Spec { return job.Throttle(sizedName(512 + past)) }),
		"meta key": enqueue(func(past int) pgwork.Spec { return job.Meta(sizedName(512+past), "") }),
		"metadata": enqueue(func(past int) pgwork.Spec { return job.Meta("k", sizedName(64<<10-1+past)) }),
		"priority": enqueue(func(past int) pgwork.Spec { return job.Priority(math.MaxInt32 + past) }),
		"urgency":  enqueue(func(past int) pgwork.Spec { return job.Priority(math.MinInt32 - past) }),
		"attempts": enqueue(func(past int) pgwork.Spec { return job.MaxAttempts(math.MaxInt32 + past) }),
		"window":   enqueue(func(past int) pgwork.Spec { return job.UniqueFor("w", time.Duration(1-past)*math.MaxInt64) }),
		"run time": enqueue(func(past int) pgwork.Spec { return job.At(time.Date(9998, 12, 31, 23, 59, 59+past, 0, time.UTC)) }),
		"nesting": enqueue(func(past int) pgwork.Spec {
			return pgwork.Task[json.RawMessage]{Name: "deep"}.With([]byte(strings.Repeat("[", 10_000+past) + strings.Repeat("]", 10_000+past)))
		}),
		"limit name": func(db pgwork.DB, past int) error {
			return f.LimitGroup(f.ctx, db, sizedName(512+past), pgwork.Limit{Concurrency: 1})
		},
		"limit": func(db pgwork.DB, past int) error {
			return f.LimitTask(f.ctx, db, "t", pgwork.Limit{Concurrency: math.MaxInt32, Rate: math.MaxInt32 + past, Per: math.MaxInt64})
		},
		"schedule name": func(db pgwork.DB, past int) error {
			return f.SetSchedule(f.ctx, db, pgwork.Schedule{Name: sizedName(512 + past), Cron: "@yearly", Backfill: math.MaxInt64, Spec: job})
		},
	} {
		assert.NoError(t, pgx.BeginFunc(f.ctx, f.pool, func(tx pgx.Tx) error {
			assert.ErrorIs(t, use(tx, 1), pgwork.ErrInvalid, what)
			return use(tx, 0)
		}), what)
	}

	handler, ran := recording(task)
	f.drain(pgwork.WorkOptions{}, handler)
	assert.Len(t, ran, 9, "all but the job for 9998")
}

func TestTheLongestNamesFitTogether(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	name := sizedName(512)
	task := pgwork.Task[int]{Name: name, Keep: math.MaxInt64}
	require.NoError(t, f.LimitGroup(f.ctx, f.pool, name, pgwork.Limit{Rate: 1, Per: time.Hour}))
	id := f.add(task.With(1).Lane(name).Group(name).Debounce(name))
	f.drain(pgwork.WorkOptions{}, task.Handler(func(ctx context.Context, job *pgwork.Job[int]) error {
		step := func(context.Context) (int, error) { return 1, nil }
		_, err := pgwork.Step(ctx, job, sizedName(513), step)
		assert.ErrorIs(t, err, pgwork.ErrInvalid)
		_, err = pgwork.Step(ctx, job, name, step)
		return err
	}))
	job := f.job(id)
	assert.Equal(t, pgwork.StateSucceeded, job.State)
	assert.Equal(t, []string{name, name, name, name}, []string{job.Task, job.Lane, job.Group, job.Key})
}

func TestLimitsFromSQL(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	for arguments, cause := range map[string]string{ // $1 is 0 at the limit, and 1 beyond it
		`repeat('é', 256) || repeat('x', $1)`:                                           "512_bytes",
		`'t', queue_name => repeat('x', 512 + $1)`:                                      "512_bytes",
		`'t', job_key => repeat('x', 512 + $1)`:                                         "512_bytes",
		`'t', job_key => repeat('x', 1 - $1)`:                                           "512_bytes",
		`'t', flags => array[repeat('x', 512 + $1)]`:                                    "512_bytes",
		`'t', flags => array_fill(repeat('x', 508), array[128 + $1])`:                   "64 KiB",
		`'t', max_attempts => 1 - $1`:                                                   "max_attempts",
		`'t', run_at => '9998-12-31 23:59:59Z'::timestamptz + $1::int * '1s'::interval`: "9998",
		`'t', to_json(repeat('x', (16 << 20) - 2 + $1))`:                                "16_mib",
	} {
		_, err := f.pool.Exec(f.ctx, `select pgwork.add_job(`+arguments+`)`, 1)
		assert.True(t, store.Refused(err), "%s: %v", arguments, err)
		assert.ErrorContains(t, err, cause, arguments)
		id := queryOne[int64](f, `select pgwork.add_job(`+arguments+`)`, 0)
		assert.Equal(t, id, f.job(id).ID, "Go can read it")
	}

	const appendTo = `select pgwork.add_job('t', json_build_array(repeat('x', $1)), job_key => 'growing')`
	id := queryOne[int64](f, appendTo, payloadLimit-8)
	f.exec(appendTo, 1)
	_, err := f.pool.Exec(f.ctx, appendTo, 0)
	assert.ErrorContains(t, err, "16_mib")
	assert.Equal(t, payloadLimit, len(f.job(id).RawPayload))
}

func TestTheLargestPayloadResultAndError(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	task := pgwork.Task[string]{Name: "t", Keep: time.Hour, Backoff: noBackoff, MaxAttempts: 3}
	tooLarge := sizedString(payloadLimit + 1)
	largest := tooLarge[1:]
	_, err := f.Enqueue(f.ctx, f.pool, task.With(tooLarge))
	require.ErrorIs(t, err, pgwork.ErrInvalid)

	spec := task.With(largest)
	large, failing := f.add(spec), f.add(task.With("fails"))
	f.drain(pgwork.WorkOptions{}, task.Handler(func(_ context.Context, job *pgwork.Job[string]) error {
		if job.ID == failing {
			return errors.New(sizedName(8<<10 + job.Attempt - 1))
		}
		assert.ErrorIs(t, job.SetResult(tooLarge), pgwork.ErrInvalid)
		return job.SetResult(job.Payload)
	}))
	assert.True(t, string(f.job(large).Result) == `"`+largest+`"`, "the payload came back as the result")
	failures := f.job(failing).Errors
	require.Len(t, failures, 3)
	for _, failure := range failures {
		assert.Equal(t, sizedName(8<<10), failure.Error)
	}

	_, err = f.EnqueueMany(f.ctx, f.pool, slices.Repeat([]pgwork.Spec{spec}, 16))
	assert.ErrorIs(t, err, pgwork.ErrInvalid)
	assert.ErrorContains(t, err, "256 MiB")
}

func TestCountsPastTheirLimitsAreRefused(t *testing.T) {
	t.Parallel()
	const million = 1_000_000
	f := openFixture(t, pgtest.Database(t), pgwork.Options{})
	task := pgwork.Task[int]{Name: "t"}
	_, err := f.EnqueueMany(f.ctx, f.pool, slices.Repeat([]pgwork.Spec{task.With(1)}, million+1))
	assert.ErrorIs(t, err, pgwork.ErrInvalid)

	_, err = pgwork.New(f.pool, &pgwork.Options{Schema: sizedName(64)})
	assert.ErrorIs(t, err, pgwork.ErrInvalid)
}

func TestTheLargestBatch(t *testing.T) {
	t.Parallel()
	const largest = 5000
	f := newFixture(t)
	task := pgwork.Task[int]{Name: "t"}
	f.addAll(numbered(task, largest+1)...)
	var sizes []int
	count := func(_ context.Context, jobs []*pgwork.Job[int]) error {
		sizes = append(sizes, len(jobs))
		return nil
	}
	require.ErrorIs(t, f.WorkUntilIdle(f.ctx, nil, task.BatchHandler(largest+1, count)), pgwork.ErrInvalid)
	f.drain(pgwork.WorkOptions{Concurrency: 1}, task.BatchHandler(largest, count))
	assert.Equal(t, []int{largest, 1}, sizes)
}

// BenchmarkLargestCalls enqueues the most that one call takes, and a tenth of it, which is too slow
// for a test. One more is refused.
func BenchmarkLargestCalls(b *testing.B) {
	task := pgwork.Task[string]{Name: "t"}
	for _, c := range []struct {
		unit  string
		limit int
		build func(n int) []pgwork.Spec
	}{
		{"jobs", 1_000_000, func(n int) []pgwork.Spec { return slices.Repeat([]pgwork.Spec{task.With("")}, n) }},
		{"MiB", 256, func(n int) []pgwork.Spec {
			return slices.Repeat([]pgwork.Spec{task.With(sizedString(1<<20 - len(task.Name)))}, n)
		}},
		{"parents", 1_000_000, func(n int) []pgwork.Spec {
			ids := make([]int64, n)
			for i := range ids {
				ids[i] = 1<<40 + int64(i)
			}
			return []pgwork.Spec{task.With("").After(ids...)}
		}},
	} {
		for _, n := range []int{c.limit / 10, c.limit} {
			b.Run(fmt.Sprint(c.unit, "=", n), func(b *testing.B) {
				q, err := pgwork.New(pgtest.Pool(b, pgtest.Database(b)), nil)
				require.NoError(b, err)
				require.NoError(b, q.Migrate(b.Context()))
				_, err = q.Pool().Exec(b.Context(), `select setval('pgwork.job_id', 1::bigint << 41)`) // past the parents
				require.NoError(b, err)
				_, err = q.EnqueueMany(b.Context(), q.Pool(), c.build(c.limit+1))
				require.ErrorIs(b, err, pgwork.ErrInvalid)
				jobs := c.build(n)
				b.ReportAllocs()
				for b.Loop() {
					_, err := q.EnqueueMany(b.Context(), q.Pool(), jobs)
					require.NoError(b, err)
				}
			})
		}
	}
}
