package store

import (
	"cmp"
	"context"
	"errors"
	"net"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
)

const (
	connectTimeout = 10 * time.Second
	// idleTimeout is how long a connection stays open with no call.
	idleTimeout = 10 * time.Second
)

// connection is one connection, which opens when it is needed. It is a pool of one, since only a pool
// runs the application's hooks.
type connection struct {
	pool    *pgxpool.Pool
	traffic meter
}

// newConnection takes another pool's settings and hooks. Its traffic also counts on total, and its
// notifications go to notified. Either may be nil.
func newConnection(like *pgxpool.Pool, total *meter, notified func(*pgconn.Notification)) *connection {
	c := &connection{traffic: meter{total: total}}
	cfg := like.Config()
	cfg.MaxConns, cfg.MinConns, cfg.MinIdleConns = 1, 0, 0
	cfg.MaxConnIdleTime = min(cmp.Or(cfg.MaxConnIdleTime, idleTimeout), idleTimeout)
	cfg.HealthCheckPeriod = min(cfg.HealthCheckPeriod, idleTimeout/2)
	// Every call here is retried, so a ping would only add a round trip.
	cfg.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	cfg.ConnConfig.ConnectTimeout = cmp.Or(cfg.ConnConfig.ConnectTimeout, connectTimeout)
	cfg.ConnConfig.OnNotification = func(_ *pgconn.PgConn, n *pgconn.Notification) {
		if notified != nil {
			notified(n)
		}
	}
	cfg.ConnConfig.BuildContextWatcherHandler = func(c *pgconn.PgConn) ctxwatch.Handler { // the end of a context must hold
		return &pgconn.DeadlineContextWatcherHandler{Conn: c.Conn()}
	}
	hook := cfg.BeforeConnect
	cfg.BeforeConnect = func(ctx context.Context, settings *pgx.ConnConfig) error {
		if hook != nil { // first, since it may set a dialer
			if err := hook(ctx, settings); err != nil {
				return err
			}
		}
		dial := settings.DialFunc
		settings.DialFunc = func(ctx context.Context, network, address string) (net.Conn, error) {
			conn, err := dial(ctx, network, address)
			if err != nil {
				return nil, err
			}
			return meteredConn{conn, &c.traffic}, nil
		}
		return nil
	}
	c.pool, _ = pgxpool.NewWithConfig(context.Background(), cfg) // it fails only for a size below 1
	return c
}

func (c *connection) isOpen() bool { return c.pool.Stat().IdleConns() > 0 }

// use runs fn until it returns or falls silent. A missing grant gets a second try on a new
// connection: the credentials may have been rotated, and the old role stripped of its rights.
func (c *connection) use(ctx context.Context, patience time.Duration, fn func(context.Context, *pgx.Conn) error) error {
	err := c.try(ctx, patience, fn)
	if HasCode(err, codeNoPrivilege) {
		c.pool.Reset()
		err = c.try(ctx, patience, fn)
	}
	return err
}

func (c *connection) try(ctx context.Context, patience time.Duration, fn func(context.Context, *pgx.Conn) error) error {
	ctx, stop := c.traffic.watch(ctx, patience)
	defer stop()
	conn, err := c.pool.Acquire(ctx)
	if err == nil {
		defer conn.Release()
		err = fn(ctx, conn.Conn())
	}
	if err != nil && errors.Is(context.Cause(ctx), errSilent) {
		if conn != nil {
			_ = conn.Conn().PgConn().Conn().Close() // or pgx would wait for the rest of the reply
		}
		return errSilent
	}
	return err
}
