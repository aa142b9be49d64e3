package store

import (
	"context"
	"time"

	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgconn/ctxwatch"
	"github.com/jackc/pgx/v5/pgxpool"
)

// PoolLike returns a new pool with another's settings and hooks, and at most size connections.
func PoolLike(ctx context.Context, like *pgxpool.Pool, size int32) (*pgxpool.Pool, error) {
	cfg := like.Config()
	cfg.MaxConns, cfg.MinConns, cfg.MinIdleConns = size, 0, 0
	cfg.ConnConfig.OnNotification = nil
	cfg.ConnConfig.BuildContextWatcherHandler = func(c *pgconn.PgConn) ctxwatch.Handler { // deadlines must hold
		return &pgconn.DeadlineContextWatcherHandler{Conn: c.Conn()}
	}
	if cfg.ConnConfig.ConnectTimeout == 0 { // an attempt keeps its place in the pool until it ends
		cfg.ConnConfig.ConnectTimeout = 10 * time.Second
	}
	// Every call here is retried, so a ping would only add a round trip.
	cfg.ShouldPing = func(context.Context, pgxpool.ShouldPingParams) bool { return false }
	return pgxpool.NewWithConfig(context.WithoutCancel(ctx), cfg)
}

// ClosePool closes a pool, but doesn't wait long for connections on a dead network.
func ClosePool(pool *pgxpool.Pool) {
	closed := make(chan struct{})
	go func() {
		pool.Close()
		close(closed)
	}()
	select {
	case <-closed:
	case <-time.After(time.Second):
	}
}
