package test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/pgtest"
)

// Nothing that a worker or its application does can delay a renewal.

var twoSecondLease = pgwork.WorkOptions{Lease: 2 * time.Second}

func TestStepsDoNotDelayARenewal(t *testing.T) {
	t.Parallel()
	const handlers = 500
	f := newFixture(t)
	far, proxy := f.proxied()
	proxy.Delay(10 * time.Millisecond)
	f.addAll(numbered(plainTask, handlers)...)
	opts := twoSecondLease
	opts.Concurrency = handlers
	ended := make(chan error, 2*handlers)
	far.start(opts, plainTask.Handler(func(ctx context.Context, job *pgwork.Job[int]) (err error) {
		for i, start := 0, time.Now(); err == nil && time.Since(start) < 2*opts.Lease; i++ {
			_, err = pgwork.Step(ctx, job, fmt.Sprint(i), func(context.Context) (int, error) { return i, nil })
		}
		ended <- context.Cause(ctx)
		return err
	}))
	for range handlers {
		require.NoError(t, receive(t, ended))
	}
	f.awaitEmpty()
}

func TestLockedJobTableDoesNotDelayARenewal(t *testing.T) {
	t.Parallel()
	f := newFixture(t)
	handler, runs := holding(t, plainTask)
	f.start(twoSecondLease, handler)
	f.add(plainTask.With(0))
	run := receive(t, runs)
	tx := f.begin()
	_, err := tx.Exec(f.ctx, `lock table pgwork.job`)
	require.NoError(t, err)
	f.awaitClock(2 * twoSecondLease.Lease)
	assert.NoError(t, context.Cause(run.ctx))
	require.NoError(t, tx.Rollback(f.ctx))
	run.finish(nil)
	f.awaitEmpty()
	assert.Empty(t, runs)
}

func TestRenewalsGoAroundAFullPooler(t *testing.T) {
	t.Parallel()
	// Four handlers hold all of the pooler's server connections for longer than the lease.
	start := func(t *testing.T, direct bool) (f, pooled *fixture, ended <-chan error) {
		f = newFixture(t)
		pooled = openFixture(t, pgtest.PgBouncer(t, f.url, "default_pool_size=4"), pgwork.Options{}, execMode(pgx.QueryExecModeExec))
		opts, causes := twoSecondLease, make(chan error, 100)
		if direct {
			opts.ListenPool = f.pool
		}
		f.addAll(numbered(plainTask, 4)...)
		pooled.start(opts, plainTask.Handler(func(ctx context.Context, _ *pgwork.Job[int]) error {
			_, err := pooled.pool.Exec(context.WithoutCancel(ctx), `select pg_sleep(3)`)
			causes <- context.Cause(ctx)
			return err
		}))
		return f, pooled, causes
	}
	t.Run("with a ListenPool", func(t *testing.T) {
		t.Parallel()
		f, _, ended := start(t, true)
		for range 4 {
			require.NoError(t, receive(t, ended))
		}
		f.awaitEmpty()
	})
	t.Run("or the loss is explained", func(t *testing.T) {
		t.Parallel()
		_, pooled, ended := start(t, false)
		require.ErrorIs(t, receive(t, ended), pgwork.ErrClaimLost)
		assert.Regexp(t, `lost a lease.*likely_cause=.*pooler`, pooled.logs.String())
	})
}

func TestRenewalsFallBackFromTheDirectConnection(t *testing.T) {
	t.Parallel()
	for name, route := range map[string]func(*fixture) (dbURL string, fault func()){
		"that is silent": func(f *fixture) (string, func()) {
			proxy := pgtest.NewProxy(f.t, f.url)
			return proxy.URL, proxy.Blackhole
		},
		"whose role may only listen": func(f *fixture) (string, func()) {
			_, dbURL := f.newRole()
			return dbURL, func() {}
		},
		"to another database": func(f *fixture) (string, func()) { return newFixture(f.t).url, func() {} },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := newFixture(t)
			dbURL, fault := route(f)
			opts := steadyLease
			opts.ListenPool = pgtest.Pool(t, dbURL)
			handler, runs := holding(t, plainTask)
			f.start(opts, handler)
			f.add(plainTask.With(0))
			run := receive(t, runs)
			fault()
			f.awaitSQL(`select expires_at > claimed_at + $1 from pgwork.lease`, 2*opts.Lease)
			assert.NoError(t, context.Cause(run.ctx))
			assert.LessOrEqual(t, strings.Count(f.logs.String(), "lost the LISTEN connection"), 1)
		})
	}
}
