package torture

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/jackc/pgx/v5"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/pgtest"
	"github.com/pgwork/pgwork/test/torture/history"
)

// A fault is one thing that goes wrong, to one node or to the server, and is then put right.
type fault struct {
	faultKind
	node  *node
	lasts time.Duration
}

type faultKind struct {
	name string
	// weight is how often this kind is chosen, relative to the others.
	weight int
	// longest bounds the fault's duration. Where it is over a lease, some faults make leases expire and some don't.
	longest time.Duration
	// onServer faults come one at a time. Others come one at a time for each node.
	onServer bool
	do       func(c *coordinator, ctx context.Context, f fault) error
}

var faultKinds = []faultKind{
	{"SIGKILL", 10, lease / 4, false, stopping(syscall.SIGKILL)},
	{"SIGTERM", 3, lease / 4, false, stopping(syscall.SIGTERM)},
	{"SIGSTOP", 8, 2 * lease, false, (*coordinator).freeze},
	{"dropped", 4, lease / 2, false, onNetwork((*pgtest.Proxy).Cut, nil)},
	{"lost-replies", 6, lease / 4, false, onNetwork((*pgtest.Proxy).BlackholeReplies, (*pgtest.Proxy).Cut)},
	{"partition", 4, 2 * lease, false, onNetwork((*pgtest.Proxy).Blackhole, nil)},
	{"half-open", 2, 6 * lease, false, onNetwork(func(p *pgtest.Proxy) { p.BlackholeSenders("") }, nil)},
	{"delayed", 3, lease, false, onNetwork(func(p *pgtest.Proxy) { p.Delay(lease / 10) }, func(p *pgtest.Proxy) { p.Delay(0) })},
	{"long-transaction", 3, 2 * lease, false, (*coordinator).holdTransaction},
	{"terminated", 5, lease / 4, true, (*coordinator).terminateBackends},
	{"restart", 2, lease, true, (*coordinator).restartServer},
	{"failover", 1, lease / 2, true, (*coordinator).failOver},
}

// planFaults chooses n faults from the seed. The first round has one of each kind.
func planFaults(seed uint64, n int, nodes []*node) (plan []fault) {
	rng := rand.New(rand.NewPCG(seed, 0))
	for round := slices.Clone(faultKinds); len(plan) < n; {
		for _, i := range rng.Perm(len(round)) {
			plan = append(plan, fault{round[i], pick(rng, nodes...), time.Duration(rng.Int64N(int64(round[i].longest)))})
		}
		round = nil
		for _, kind := range faultKinds {
			round = append(round, slices.Repeat([]faultKind{kind}, kind.weight)...)
		}
	}
	return plan[:n]
}

func (c *coordinator) inject(ctx context.Context, f fault) error {
	busy := &f.node.busy
	if f.onServer {
		busy = &c.serverBusy
	}
	busy.Lock()
	defer busy.Unlock()
	began := history.Now()
	if err := f.do(c, ctx, f); err != nil {
		return err
	}
	c.log.Add(history.Event{Kind: history.Fault, Name: f.name, Text: f.node.name, Then: began})
	return nil
}

func stopping(s syscall.Signal) func(*coordinator, context.Context, fault) error {
	return func(c *coordinator, ctx context.Context, f fault) error {
		c.stop(f.node, s)
		engine.Sleep(ctx, f.lasts)
		return c.start(f.node)
	}
}

func (c *coordinator) freeze(ctx context.Context, f fault) error {
	f.node.process.signal(syscall.SIGSTOP)
	engine.Sleep(ctx, f.lasts)
	f.node.process.signal(syscall.SIGCONT)
	engine.Sleep(ctx, lease/5) // lets it record the stall before a SIGKILL
	return nil
}

func onNetwork(begin, end func(*pgtest.Proxy)) func(*coordinator, context.Context, fault) error {
	return func(_ *coordinator, ctx context.Context, f fault) error {
		begin(f.node.proxy)
		engine.Sleep(ctx, f.lasts)
		if end != nil {
			end(f.node.proxy)
		}
		f.node.proxy.Restore()
		return nil
	}
}

// holdTransaction keeps an old snapshot, and the locks that canceling the newest jobs would take.
func (c *coordinator) holdTransaction(ctx context.Context, f fault) error {
	return c.retry(ctx, func() error {
		tx, err := c.pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
		if err != nil {
			return err
		}
		defer tx.Rollback(ctx)
		_, err = tx.Exec(ctx, `declare old cursor for select from public.ledger;
			select from pgwork.job where priority < 0 and finished_at is null order by id desc limit 50 for no key update skip locked`)
		if err == nil {
			engine.Sleep(ctx, f.lasts)
		}
		return err
	})
}

func (c *coordinator) terminateBackends(ctx context.Context, f fault) error {
	err := c.exec(ctx, "select pg_terminate_backend(pid) from pg_stat_activity where application_name = $1", f.node.name)
	engine.Sleep(ctx, f.lasts)
	return err
}

func (c *coordinator) restartServer(ctx context.Context, f fault) error {
	if err := c.server.Stop(); err != nil {
		return err
	}
	engine.Sleep(ctx, f.lasts)
	return c.server.Restart(ctx)
}

// failOver stops the primary under load, once a new standby has been synchronous for a while.
func (c *coordinator) failOver(ctx context.Context, f fault) error {
	standby, err := c.server.Standby(ctx)
	if err != nil {
		return err
	}
	// Commits that didn't wait for the standby must have reached it too.
	err = c.exec(ctx, "insert into public.ledger values ($1, 0, 0) on conflict do nothing", c.log.Serial())
	engine.Sleep(ctx, f.lasts)
	err = errors.Join(err, c.closeServer())
	c.server = standby
	err = errors.Join(err, standby.Promote(ctx))
	for _, proxy := range c.proxies {
		err = errors.Join(err, proxy.Retarget(standby.URL))
	}
	return err
}
