package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime/pprof"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"
)

// agentEnv, when set, makes this program an agent.
const agentEnv = "PGWORK_BENCH_AGENT"

const otherTask = "other"

// A driver is a Go queue library as an agent uses it.
type driver interface {
	migrate(ctx context.Context) error
	enqueueMany(ctx context.Context, jobs []job) error
	// enqueue uses the pool if tx is nil.
	enqueue(ctx context.Context, tx pgx.Tx, j job) error
	// work runs until ctx ends, and returns once the outcomes are stored.
	work(ctx context.Context, handle func(payload) error) error
}

type job struct {
	task, lane, group, key string
	payload                payload
	priority, maxAttempts  int
	delay                  time.Duration
}

type agent struct {
	setup
	pool     *pgxpool.Pool
	driver   driver
	stopWork func() error

	mu    sync.Mutex
	tally reply
}

func serveAgent(ctx context.Context) error {
	in, out := json.NewDecoder(os.Stdin), json.NewEncoder(os.Stdout)
	a := new(agent)
	if err := in.Decode(&a.setup); err != nil {
		return err
	}
	if err := a.connect(ctx); err != nil {
		return err
	}
	if a.Profile != "" {
		file, err := os.Create(a.Profile)
		if err != nil {
			return err
		}
		defer file.Close()
		if err := pprof.StartCPUProfile(file); err != nil {
			return err
		}
		defer pprof.StopCPUProfile()
	}
	var answer reply // the first says that we are ready
	for {
		var req request
		err := errors.Join(out.Encode(answer), in.Decode(&req))
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			answer, err = a.do(ctx, req)
		}
		if err != nil {
			return fmt.Errorf("%s %s: %w", a.Library, req.Op, err)
		}
	}
}

func (a *agent) connect(ctx context.Context) error {
	config, err := pgxpool.ParseConfig(a.URL)
	if err != nil {
		return err
	}
	config.MaxConns = int32(a.Pool)
	if a.Pooler {
		config.ConnConfig.DefaultQueryExecMode = pgx.QueryExecModeCacheDescribe
	}
	if a.pool, err = pgxpool.NewWithConfig(ctx, config); err != nil {
		return err
	}
	logger := slog.New(slog.NewTextHandler(os.Stderr, &slog.HandlerOptions{Level: slog.LevelError}))
	if a.FailEvery > 0 {
		logger = slog.New(slog.DiscardHandler)
	}
	if a.Telemetry {
		recordTelemetry()
	}
	if a.Library == "river" {
		a.driver, err = newRiver(a.pool, a.setup, logger)
	} else {
		a.driver, err = newPgwork(a.pool, a.setup, logger)
	}
	return errors.Join(err, a.pool.Ping(ctx))
}

func (a *agent) do(ctx context.Context, req request) (reply, error) {
	switch req.Op {
	case "migrate":
		return reply{}, a.driver.migrate(ctx)
	case "enqueue":
		if req.Batch.Clients > 0 {
			return a.enqueueSingly(ctx, req)
		}
		return a.enqueueInBulk(ctx, req)
	case "work":
		ctx, cancel := context.WithCancel(ctx)
		var worker errgroup.Group
		worker.Go(func() error { return a.driver.work(ctx, a.handle) })
		a.stopWork = func() error { cancel(); return worker.Wait() }
		return reply{}, nil
	case "stop":
		return reply{}, a.stopWork()
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	if req.Op == "progress" {
		return reply{Count: a.tally.Count, Strays: a.tally.Strays}, nil
	}
	return a.tally, nil
}

func (r request) inTime(start time.Time) bool {
	return r.Limit == 0 || time.Since(start) < r.Limit
}

func (a *agent) enqueueInBulk(ctx context.Context, req request) (reply, error) {
	var pad []byte // random, so that it doesn't compress away
	for len(pad) < req.Batch.Bytes {
		pad = append(pad, rand.Text()...)
	}
	padding := string(pad[:req.Batch.Bytes])
	jobs := make([]job, 0, req.Chunk)
	start, done := time.Now(), 0
	for done < req.Batch.Count && req.inTime(start) {
		jobs = jobs[:0]
		for i := done; i < min(done+req.Chunk, req.Batch.Count); i++ {
			jobs = append(jobs, a.job(req.Batch, i, padding, start))
		}
		if err := a.driver.enqueueMany(ctx, jobs); err != nil {
			return reply{}, err
		}
		done += len(jobs)
	}
	return reply{Count: done, Took: time.Since(start)}, nil
}

func (a *agent) enqueueSingly(ctx context.Context, req request) (reply, error) {
	b := req.Batch
	conns := make([]*pgxpool.Conn, b.Clients) // opened before the clock starts
	for i := range conns {
		var err error
		if conns[i], err = a.pool.Acquire(ctx); err != nil {
			return reply{}, err
		}
	}
	for _, conn := range conns {
		conn.Release()
	}

	var next atomic.Int64
	clients, ctx := errgroup.WithContext(ctx)
	start := time.Now()
	for range b.Clients {
		clients.Go(func() (err error) {
			for err == nil && req.inTime(start) {
				i := int(next.Add(1)) - 1
				if i >= b.Count {
					break
				}
				if b.Rate > 0 {
					time.Sleep(time.Until(start.Add(seconds(float64(i) / b.Rate))))
				}
				j := a.job(b, i, "", time.Now())
				if b.InTx {
					err = pgx.BeginFunc(ctx, a.pool, func(tx pgx.Tx) error { return a.driver.enqueue(ctx, tx, j) })
				} else {
					err = a.driver.enqueue(ctx, nil, j)
				}
			}
			return err
		})
	}
	err := clients.Wait()
	return reply{Count: min(int(next.Load()), b.Count), Took: time.Since(start)}, err
}

func taskName(i int) string { return "task" + strconv.Itoa(i) }

// taskNames lists what a worker has handlers for.
func (s setup) taskNames() (names []string) {
	if s.Holder {
		return []string{otherTask}
	}
	for i := range s.Tasks {
		names = append(names, taskName(i))
	}
	return names
}

// job makes the ith job of b.
func (s setup) job(b batch, i int, padding string, now time.Time) job {
	j := job{
		task:     taskName(i % s.Tasks),
		payload:  payload{N: b.First + i, Pad: padding},
		priority: b.Priority + i%cmp.Or(b.Priorities, 1),
		group:    b.Group,
		delay:    b.Delay,
	}
	if b.Other {
		j.task = otherTask
	}
	if b.Decoy {
		j.payload.N = -1
	}
	if b.Stamp {
		j.payload.At = now.UnixMicro()
	}
	if b.Lanes > 0 {
		j.lane = "lane" + strconv.Itoa(i%b.Lanes)
	}
	if b.Groups > 0 {
		j.group += strconv.Itoa(i % b.Groups)
	}
	if b.Keyed {
		j.key = "key" + strconv.Itoa(i)
	}
	if s.FailEvery > 0 {
		j.maxAttempts = 1
	}
	return j
}

var errPlanned = errors.New("failing as planned")

func (a *agent) handle(p payload) error {
	a.record(p)
	switch {
	case a.Holder:
		select {}
	case a.FailEvery > 0 && p.N%a.FailEvery == 0:
		return errPlanned
	case a.Sleep > 0 && p.N%cmp.Or(a.SleepEvery, 1) == 0:
		time.Sleep(a.Sleep)
	}
	return nil
}

func (a *agent) record(p payload) {
	a.mu.Lock()
	defer a.mu.Unlock()
	t := &a.tally
	if p.At != 0 {
		t.Waits = append(t.Waits, time.Since(time.UnixMicro(p.At)))
	}
	if p.N < 0 {
		t.Strays++
		return
	}
	for len(t.Seen) <= p.N/8 {
		t.Seen = append(t.Seen, 0)
	}
	t.Seen[p.N/8] |= 1 << (p.N % 8)
	t.Count++
}

func seconds(s float64) time.Duration { return time.Duration(s * float64(time.Second)) }
