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
	target  target
	do      func(c *coordinator, ctx context.Context, f fault) error
}

// target is what a fault is done to. Each node has one fault at a time, and so has the server.
type target int

const (
	onNode     target = iota
	onBackends        // on the server, but felt only by one node
	onServer
)

var faultKinds = []faultKind{
	{"SIGKILL", 10, lease / 4, onNode, stopping(syscall.SIGKILL)},
	{"SIGTERM", 3, lease / 4, onNode, stopping(syscall.SIGTERM)},
	{"SIGSTOP", 8, 2 * lease, onNode, (*coordinator).freeze},
	{"dropped", 4, lease / 2, onNode, onNetwork((*pgtest.Proxy).Cut, nil)},
	{"lost-replies", 6, lease / 4, onNode, onNetwork((*pgtest.Proxy).BlackholeReplies, (*pgtest.Proxy).Cut)},
	{"partition", 4, 2 * lease, onNode, onNetwork((*pgtest.Proxy).Blackhole, nil)},
	{"half-open", 2, history.LongestFault, onNode, onNetwork(func(p *pgtest.Proxy) { p.BlackholeSenders("") }, nil)},
	{"delayed", 3, lease, onNode, slowed(link{delay: lease / 10})},
	{"slow-link", 3, 2 * lease, onNode, slowed(link{10 * time.Millisecond, 1_000_000})},
	{"long-transaction", 3, 2 * lease, onNode, (*coordinator).holdTransaction},
	{"terminated", 5, lease / 4, onBackends, (*coordinator).terminateBackends},
	{"restart", 2, lease, onServer, (*coordinator).restartServer},
	{"failover", 1, lease / 2, onServer, (*coordinator).failOver},
	{"async-failover", 1, lease / 2, onServer, (*coordinator).failOverWithLoss},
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
	if f.target != onNode {
		busy = &c.serverBusy
	}
	busy.Lock()
	defer busy.Unlock()
	e := history.Event{Kind: history.Fault, Name: f.name, Then: history.Now()}
	if f.target != onServer {
		e.Text = f.node.name
	}
	if err := f.do(c, ctx, f); err != nil {
		return err
	}
	c.log.Add(e)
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

func slowed(l link) func(*coordinator, context.Context, fault) error {
	return func(_ *coordinator, ctx context.Context, f fault) error {
		f.node.setLink(l)
		engine.Sleep(ctx, f.lasts)
		f.node.setLink(f.node.link)
		return nil
	}
}

// holdTransaction keeps an old snapshot, and the locks that canceling some jobs would take: the
// newest, but for canaries, and some that wait in lanes.
func (c *coordinator) holdTransaction(ctx context.Context, f fault) error {
	return c.retry(ctx, func() error {
		tx, err := c.pool.BeginTx(ctx, pgx.TxOptions{IsoLevel: pgx.ReadCommitted})
		if err != nil {
			return err
		}
		defer tx.Rollback(ctx)
		_, err = tx.Exec(ctx, `declare old cursor for select from public.ledger;
			select from pgwork.job where priority < 0 and task <> 'canary' and finished_at is null
			order by id desc limit 50 for no key update skip locked;
			select from pgwork.job where lane_place > 0 limit 50 for no key update skip locked`)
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
	return errors.Join(err, c.server.Stop(), c.promote(ctx, standby))
}

// failOverWithLoss promotes a standby that has missed the primary's last commits.
func (c *coordinator) failOverWithLoss(ctx context.Context, f fault) error {
	standby, err := c.server.AsyncStandby(ctx)
	if err != nil {
		return err
	}
	loss := history.Event{Kind: history.Loss, Then: history.Now()}
	err = errors.Join(standby.CatchUp(ctx, c.server), standby.Stop(), c.awaitClaims(ctx))
	engine.Sleep(ctx, f.lasts)
	err = errors.Join(err, c.server.Stop())
	c.log.Add(loss)
	return errors.Join(err, standby.Restart(ctx), c.promote(ctx, standby))
}

// awaitClaims waits for new claims, so that a failover has some to lose on a slow machine too.
func (c *coordinator) awaitClaims(ctx context.Context) error {
	since := history.Now()
	return c.await(ctx, "select count(distinct began) >= 10 from public.claim where began > $1", since)
}

// promote puts a standby in the place of the primary, which has stopped.
func (c *coordinator) promote(ctx context.Context, standby *pgtest.Server) error {
	err := standby.Promote(ctx)
	for _, proxy := range c.proxies {
		err = errors.Join(err, proxy.Retarget(standby.URL))
	}
	err = errors.Join(err, c.closeServer())
	c.server = standby
	return err
}
