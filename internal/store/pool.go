package store

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	// callsPerWorker is how many calls a worker makes at once, and maxSharedConns how many all the
	// workers of one pool do, unless that pool is larger.
	callsPerWorker = 2
	maxSharedConns = 10
	// fullServerPause is how long a connection stays out of use after the server had no room for it.
	fullServerPause = 5 * time.Second
	// directYield is how long the direct connection stays closed to make room for calls.
	directYield = time.Second
)

// sharedPool holds the connections of all the workers that have one application pool's settings.
type sharedPool struct {
	like    *pgxpool.Pool
	workers int           // guarded by sharedPools.mu
	vacancy chan struct{} // has a token for each connection that a call may take
	traffic meter

	mu   sync.Mutex // guards the rest
	all  []*connection
	free []*connection // the last is taken first, so that the others stand idle and close
	// resting counts the tokens that are held back because the server is full.
	resting  int
	direct   *Direct
	nextDial time.Time // of a direct connection
}

var sharedPools = struct {
	mu sync.Mutex
	of map[*pgxpool.Pool]*sharedPool
}{of: map[*pgxpool.Pool]*sharedPool{}}

// joinPool returns the shared pool that is like an application's, with room for more calls. It opens
// no connection.
func joinPool(like *pgxpool.Pool, calls int) *sharedPool {
	sharedPools.mu.Lock()
	defer sharedPools.mu.Unlock()
	p := sharedPools.of[like]
	if p == nil {
		p = &sharedPool{like: like, vacancy: make(chan struct{}, max(like.Config().MaxConns, maxSharedConns))}
		sharedPools.of[like] = p
	}
	p.workers++
	p.mu.Lock()
	defer p.mu.Unlock()
	for len(p.all) < min(p.workers*calls, cap(p.vacancy)) {
		c := newConnection(like, &p.traffic, nil)
		p.all, p.free = append(p.all, c), slices.Insert(p.free, 0, c)
		p.vacancy <- struct{}{}
	}
	return p
}

// leave closes the pool after its last worker, but doesn't wait long for connections on a dead network.
func (p *sharedPool) leave() {
	sharedPools.mu.Lock()
	p.workers--
	last := p.workers == 0
	if last {
		delete(sharedPools.of, p.like)
	}
	sharedPools.mu.Unlock()
	if !last {
		return
	}

	var closing sync.WaitGroup
	p.mu.Lock()
	for _, c := range p.all {
		closing.Go(c.pool.Close)
	}
	if p.direct != nil {
		closing.Go(p.direct.close)
	}
	p.mu.Unlock()
	closed := make(chan struct{})
	go func() {
		closing.Wait()
		close(closed)
	}()
	select {
	case <-closed:
	case <-time.After(time.Second):
	}
}

// use runs fn on a free connection. If the server has no room for that one, it waits for another.
func (p *sharedPool) use(ctx context.Context, patience time.Duration, fn func(context.Context, *pgx.Conn) error) error {
	for {
		if err := p.traffic.take(ctx, p.vacancy, patience); err != nil {
			return err
		}
		p.mu.Lock()
		c := p.free[len(p.free)-1]
		p.free = p.free[:len(p.free)-1]
		p.mu.Unlock()

		err := c.use(ctx, patience, fn)
		if rests := p.put(c, err); !rests {
			return err
		}
	}
}

// put takes a connection back from a call, and reports whether it rests because the server is full.
func (p *sharedPool) put(c *connection, err error) (rests bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil || c.isOpen() {
		p.free = append(p.free, c)
	} else {
		p.free = slices.Insert(p.free, 0, c)
	}
	if !HasCode(err, codeTooManyConnections) || p.resting == len(p.all)-1 {
		if overOwnLimit(err) && p.direct != nil { // it may hold the only connection that is to be had
			p.direct.stop()
			p.nextDial = time.Now().Add(directYield)
		}
		p.vacancy <- struct{}{}
		return false
	}
	p.rest()
	return true
}

// makeRoom closes an idle connection for the direct one's sake, unless it is the only one that is open.
func (p *sharedPool) makeRoom() {
	p.mu.Lock()
	defer p.mu.Unlock()
	inUse, idle := len(p.all)-len(p.free), slices.IndexFunc(p.free, (*connection).isOpen)
	if idle < 0 || inUse == 0 && idle == len(p.free)-1 || p.resting == len(p.all)-1 {
		return
	}
	select {
	case <-p.vacancy:
		p.free[idle].pool.Reset()
		p.rest()
	default:
	}
}

// rest holds a token back for a while. It needs mu.
func (p *sharedPool) rest() {
	p.resting++
	time.AfterFunc(fullServerPause, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.resting--
		p.vacancy <- struct{}{}
	})
}
