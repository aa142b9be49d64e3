// Package torture runs producers and workers that use every feature of the queue at once, injects
// faults into them, their networks and their database, and has package check judge the history.
//
// A seed fixes the faults and the mix of jobs. It can't fix how processes interleave.
package torture

import (
	"context"
	_ "embed" // audit.sql
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5/pgxpool"
	"golang.org/x/sync/errgroup"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/test/torture/check"
	"github.com/pgwork/pgwork/test/torture/history"
)

const (
	producers = 2
	// Faults start this far apart at least, and up to faultsAtOnce overlap.
	faultEvery   = 600 * time.Millisecond
	faultsAtOnce = 5
	// stallLimit is how long the run waits for progress before it stops waiting.
	stallLimit = time.Minute
)

// roles has the producers first. The last worker goes through PgBouncer, and the one before it is far away.
var roles = []role{producer, producer, quickWorker, quickWorker, worker, worker, worker}

var farAway = link{10 * time.Millisecond, 16_000_000}

var errStuck = errors.New("the producers are stuck behind jobs that don't run")

//go:embed audit.sql
var auditSQL string

// Config describes a run.
type Config struct {
	Seed uint64
	// The run goes on until it has committed Jobs jobs, of which Mixed are neither of the crowd,
	// bulk jobs nor canaries, and injected Faults faults.
	Jobs, Mixed, Faults int
	// Dir is an empty directory for the history and the logs.
	Dir string
	// Mutant, if not nil, breaks the queue on purpose.
	Mutant *Mutant
	// Progress gets a line now and then.
	Progress io.Writer
}

// coordinator owns the servers and the processes of a run.
type coordinator struct {
	Config
	log       *history.Log
	pool      *pgxpool.Pool // through a proxy that no fault touches
	q         *pgwork.Queue
	nodes     []*node
	proxies   []*pgtest.Proxy
	pooler    *pgtest.Server
	processes atomic.Int64

	serverBusy sync.Mutex // held for the length of a fault; guards server and limits
	limits     map[string]history.Rule
	server     *pgtest.Server
}

// Run tortures a cluster of its own. An error means that the run could not be carried out, and the
// report says whether the queue kept its promises.
func Run(ctx context.Context, cfg Config) (check.Report, error) {
	log, err := history.Create(cfg.Dir, 0)
	if err != nil {
		return check.Report{}, err
	}
	defer log.Close()
	c := &coordinator{Config: cfg, log: log, limits: map[string]history.Rule{}}
	if err := errors.Join(c.runStages(ctx), c.close()); err != nil {
		return check.Report{}, err
	}
	return Judge(cfg.Dir)
}

// Judge checks the history in dir.
func Judge(dir string) (check.Report, error) {
	checker := check.New()
	err := history.Read(dir, checker.Add)
	return checker.Report(), err
}

func (c *coordinator) runStages(ctx context.Context) error {
	for _, stage := range []func(context.Context) error{c.startDatabase, c.startNodes, c.injectFaults, c.drain, c.recordDatabase} {
		if err := stage(ctx); errors.Is(err, errStuck) { // the checker will say which
			c.log.Add(history.Event{Kind: history.Trouble, Text: err.Error()})
		} else if err != nil {
			return err
		}
	}
	return nil
}

func (c *coordinator) startDatabase(ctx context.Context) (err error) {
	// Frequent checkpoints keep recovery short, and frequent vacuums keep a standby's copy small.
	c.server, err = pgtest.Start(ctx, pgtest.Config{Settings: []string{
		"max_wal_size=256MB", "wal_keep_size=256MB", "autovacuum_naptime=3", "log_checkpoints=off",
	}})
	if err != nil {
		return err
	}
	proxy, err := c.newProxy()
	if err != nil {
		return err
	}
	if c.pool, err = pgxpool.New(ctx, proxy.URL+"&pool_max_conns=8"); err != nil {
		return err
	}
	if c.q, err = pgwork.New(c.pool, nil); err != nil {
		return err
	}
	schema, err := c.Mutant.schema()
	if err != nil {
		return err
	}
	if _, err := c.pool.Exec(ctx, schema+auditSQL); err != nil {
		return err
	}
	return errors.Join(c.setLimits(ctx, firstLimits), setSchedules(ctx, c.q, c.log))
}

func (c *coordinator) newProxy() (*pgtest.Proxy, error) {
	proxy, err := pgtest.StartProxy(c.server.URL)
	if err == nil {
		c.proxies = append(c.proxies, proxy)
	}
	return proxy, err
}

func (c *coordinator) startNodes(ctx context.Context) error {
	// Producers lose time to faults, so they aim higher than the average. With few faults or none,
	// the jobs are still spread over some seconds.
	rate := 1 + int64(1.5*float64(c.Jobs)/producers/(time.Duration(max(c.Faults, len(faultKinds)))*faultEvery).Seconds())
	for i, role := range roles {
		proxy, err := c.newProxy()
		if err != nil {
			return err
		}
		n := &node{name: fmt.Sprintf("%s%d", role, i), proxy: proxy}
		if i == len(roles)-2 {
			n.link = farAway
			n.setLink(n.link)
		}
		settings := "&pool_max_conns=6&application_name=" + n.name
		n.config = childConfig{Role: role, Node: n.name, Dir: c.Dir, URL: proxy.URL + settings, ListenURL: proxy.URL + settings, Rate: rate}
		if i == len(roles)-1 {
			if c.pooler, err = pgtest.StartPgBouncer(ctx, proxy.URL, "server_login_retry=0.2"); err != nil {
				return err
			}
			n.config.URL = c.pooler.URL + settings + "&default_query_exec_mode=exec"
		}
		c.nodes = append(c.nodes, n)
		if err := c.start(n); err != nil {
			return err
		}
	}
	return nil
}

// injectFaults spreads the faults over the jobs, so that a slow machine gets the same mix as a fast one.
// Limits keep changing meanwhile.
func (c *coordinator) injectFaults(ctx context.Context) (err error) {
	changing, stopChanging := context.WithCancel(ctx)
	var changes errgroup.Group
	changes.Go(func() error { return c.changeLimits(changing) })
	defer func() {
		stopChanging()
		err = errors.Join(err, changes.Wait())
	}()

	began := time.Now()
	faults, injecting := errgroup.WithContext(ctx)
	faults.SetLimit(faultsAtOnce)
	for i, f := range planFaults(c.Seed, c.Faults, c.nodes) {
		engine.Sleep(injecting, faultEvery)
		jobs, err := c.awaitJobs(injecting, float64(i+1)/float64(c.Faults+1))
		if err != nil {
			return errors.Join(faults.Wait(), err)
		}
		faults.Go(func() error { return c.inject(injecting, f) })
		if (i+1)%25 == 0 {
			fmt.Fprintf(c.Progress, "%6s %9d jobs %4d faults\n", time.Since(began).Round(time.Second), jobs, i+1)
		}
	}
	if err := faults.Wait(); err != nil {
		return err
	}
	_, err = c.awaitJobs(ctx, 1) // only now, since a failover takes jobs off the count
	return err
}

// awaitJobs returns how many jobs have been committed, once a share of both kinds has been.
func (c *coordinator) awaitJobs(ctx context.Context, share float64) (jobs int, err error) {
	const sql = `select coalesce(sum(jobs), 0), coalesce(sum(mixed), 0),
		exists (select from pgwork.job where state = 'ready' and task = $1 and created_at < now() - $2::interval) from public.ledger`
	var mixed int
	var starved bool // a queue that only crawls would otherwise keep the run going for hours
	for grewAt, before := time.Now(), 0.0; !starved && time.Since(grewAt) < stallLimit; engine.Sleep(ctx, 200*time.Millisecond) {
		if err := c.retry(ctx, func() error {
			return c.pool.QueryRow(ctx, sql, history.Canary, stallLimit).Scan(&jobs, &mixed, &starved)
		}); err != nil {
			return jobs, err
		}
		done := min(float64(jobs+1)/float64(c.Jobs+1), float64(mixed+1)/float64(c.Mixed+1))
		if done >= share {
			return jobs, nil
		} else if done > before {
			grewAt, before = time.Now(), done
		}
	}
	return jobs, errStuck
}

// await asks a question until the answer is yes, or for as long as the checker lets a canary wait and a
// little more. Giving up is no error: if that is the queue's fault, the checker will say so.
func (c *coordinator) await(ctx context.Context, question string, args ...any) error {
	for giveUp := time.Now().Add(check.ProgressBound + 2*lease); time.Now().Before(giveUp); engine.Sleep(ctx, 100*time.Millisecond) {
		var yes bool
		if err := c.retry(ctx, func() error { return c.pool.QueryRow(ctx, question, args...).Scan(&yes) }); err != nil || yes {
			return err
		}
	}
	return nil
}

// retry repeats a call to the database through an outage.
func (c *coordinator) retry(ctx context.Context, call func() error) error {
	for giveUp := time.Now().Add(2 * stallLimit); ; {
		if err := call(); err == nil || time.Now().After(giveUp) || !engine.Sleep(ctx, 100*time.Millisecond) {
			return err
		}
	}
}

func (c *coordinator) exec(ctx context.Context, sql string, args ...any) error {
	return c.retry(ctx, func() error {
		_, err := c.pool.Exec(ctx, sql, args...)
		return err
	})
}

// closeServer stops the primary as a crash would, and keeps its log.
func (c *coordinator) closeServer() error {
	err := c.server.Stop()
	path := filepath.Join(c.Dir, fmt.Sprintf("postgres-%d.log", c.log.Serial()))
	return errors.Join(err, os.WriteFile(path, []byte(c.server.Log()), 0o600), c.server.Close())
}

func (c *coordinator) close() (err error) {
	for _, n := range c.nodes {
		c.stop(n, syscall.SIGKILL)
	}
	if c.pooler != nil {
		err = c.pooler.Close()
	}
	for _, proxy := range c.proxies {
		proxy.Close()
	}
	if c.pool != nil {
		c.pool.Close()
	}
	if c.server != nil {
		err = errors.Join(err, c.closeServer())
	}
	return err
}
