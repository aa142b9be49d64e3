package store

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgwork/pgwork/internal/engine"
)

const (
	// listenTimeout bounds LISTEN, UNLISTEN and a ping.
	listenTimeout = 3 * time.Second
	// redialPause is the least time between two attempts to connect, however many workers want one.
	redialPause = 200 * time.Millisecond
)

var errClosed = errors.New("the connection was closed")

// Direct is the connection on which all the workers of one pool listen and renew their leases. Nothing
// that is sent on it waits for a lock or is large. Once it is lost, [Worker.Direct] returns a new one.
type Direct struct {
	conn     *connection
	dialAt   time.Time
	requests chan request
	stop     context.CancelFunc
	lost     chan struct{}
	err      error // why, once lost is closed
	closed   chan struct{}
	// idle says that no statement is under way, and proven that a notification has come at such a time.
	idle, proven atomic.Bool

	mu          sync.Mutex
	subscribers map[string][]*subscriber // by channel
}

type subscriber struct{ notify func(payload string) }

type request struct {
	run   func(context.Context, *pgx.Conn) error
	limit time.Duration
	done  chan struct{}
}

// Direct returns the worker's direct connection, which may still be opening.
func (w *Worker) Direct() *Direct {
	p := w.directPool
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.direct != nil {
		select {
		case <-p.direct.lost:
		default:
			return p.direct
		}
	}
	dialAt := time.Now().Add(max(time.Until(p.nextDial), 0))
	p.nextDial = dialAt.Add(redialPause)
	ctx, stop := context.WithCancel(context.Background())
	d := &Direct{
		dialAt: dialAt, requests: make(chan request), stop: stop, lost: make(chan struct{}), closed: make(chan struct{}),
		subscribers: map[string][]*subscriber{},
	}
	d.conn, p.direct = newConnection(p.like, nil, d.deliver), d
	go func() {
		defer close(d.closed)
		defer d.conn.pool.Close()
		defer close(d.lost)
		defer stop()
		if d.err = d.serve(ctx); overOwnLimit(d.err) {
			p.makeRoom()
		}
	}()
	return d
}

func (d *Direct) close() {
	d.stop()
	<-d.closed
}

// serve connects, and then runs requests until one fails. Between them it reads notifications.
func (d *Direct) serve(ctx context.Context) error {
	engine.Sleep(ctx, time.Until(d.dialAt))
	pooled, err := d.conn.pool.Acquire(ctx)
	if err != nil {
		return err
	}
	defer pooled.Release()
	for {
		r, err := d.nextRequest(ctx, pooled.Conn().PgConn())
		if err != nil {
			return err
		}
		bounded, cancel := context.WithTimeout(context.WithoutCancel(ctx), r.limit)
		err = r.run(bounded, pooled.Conn())
		cancel()
		if err != nil {
			return err
		}
		close(r.done)
	}
}

func (d *Direct) nextRequest(ctx context.Context, conn *pgconn.PgConn) (request, error) {
	d.idle.Store(true)
	defer d.idle.Store(false)
	reading, interrupt := context.WithCancel(ctx)
	defer interrupt()
	ended := make(chan error)
	go func() {
		var err error
		for err == nil {
			err = conn.WaitForNotification(reading)
		}
		ended <- err
	}()
	select {
	case r := <-d.requests:
		interrupt()
		<-ended // if the connection has failed too, so will the request
		return r, nil
	case err := <-ended:
		if ctx.Err() != nil {
			err = errClosed
		}
		return request{}, err
	}
}

// do runs fn when its turn comes. An error from fn loses the connection. The end of ctx doesn't stop fn,
// since others share the connection.
func (d *Direct) do(ctx context.Context, limit time.Duration, fn func(context.Context, *pgx.Conn) error) error {
	r := request{fn, limit, make(chan struct{})}
	for requests := d.requests; ; requests = nil {
		select {
		case requests <- r:
		case <-r.done:
			return nil
		case <-d.lost:
			return d.err
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (d *Direct) exec(ctx context.Context, statement string) error {
	return d.do(ctx, listenTimeout, func(ctx context.Context, conn *pgx.Conn) error {
		return conn.PgConn().Exec(ctx, statement).Close()
	})
}

// Lost is closed once the connection has failed.
func (d *Direct) Lost() <-chan struct{} { return d.lost }

// Err says why the connection was lost.
func (d *Direct) Err() error {
	<-d.lost
	return d.err
}

// Ping loses the connection unless the server answers.
func (d *Direct) Ping(ctx context.Context) error { return d.exec(ctx, "-- ping") }

// Silence is the time since anything arrived.
func (d *Direct) Silence() time.Duration { return d.conn.traffic.silence(d.dialAt) }

// Proven reports whether a notification has arrived between statements. A transaction pooler passes
// one on only by chance, in the middle of a statement.
func (d *Direct) Proven() bool { return d.proven.Load() }

// Listen passes a channel's payloads to notify, which must not block, until stop is called.
func (d *Direct) Listen(ctx context.Context, channel string, notify func(payload string)) (stop func(), err error) {
	s, name := &subscriber{notify}, pgx.Identifier{channel}.Sanitize()
	d.mu.Lock()
	d.subscribers[channel] = append(d.subscribers[channel], s)
	d.mu.Unlock()
	unlisten := func(ctx context.Context, conn *pgx.Conn) error {
		d.mu.Lock()
		wanted := d.subscribers[channel] != nil
		d.mu.Unlock()
		if wanted {
			return nil
		}
		return conn.PgConn().Exec(ctx, "unlisten "+name).Close()
	}
	stop = func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		d.subscribers[channel] = slices.DeleteFunc(d.subscribers[channel], func(other *subscriber) bool { return other == s })
		if len(d.subscribers[channel]) == 0 {
			delete(d.subscribers, channel)
			go func() { _ = d.do(context.WithoutCancel(ctx), listenTimeout, unlisten) }() // a lost connection listens to nothing
		}
	}
	if err := d.exec(ctx, "listen "+name); err != nil {
		stop()
		return nil, err
	}
	return stop, nil
}

func (d *Direct) deliver(n *pgconn.Notification) {
	if d.idle.Load() {
		d.proven.Store(true)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for _, s := range d.subscribers[n.Channel] {
		s.notify(n.Payload)
	}
}
