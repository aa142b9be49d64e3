package pgtest

import (
	"context"
	"fmt"
	"os"
	"sync"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"
)

// shared is the server of this test binary, found when a test first needs it.
var shared struct {
	once   sync.Once
	server *Server
	err    error
}

// Main runs a package's tests and then closes the server that they shared. Call it from
// TestMain, which exits with the tests' status when it returns.
func Main(m *testing.M) {
	m.Run()
	if shared.server == nil {
		return
	}
	if err := shared.server.Close(); err != nil {
		fmt.Fprintln(os.Stderr, "pgtest:", err)
		os.Exit(1)
	}
}

// Database returns the URL of an empty database on the package's shared server.
// It is dropped when the test ends.
func Database(t testing.TB) string {
	t.Helper()
	shared.once.Do(func() { shared.server, shared.err = Find(context.Background()) })
	check(t, shared.err)
	dbURL, drop, err := shared.server.CreateDatabase(t.Context())
	check(t, err)
	t.Cleanup(func() { check(t, drop()) })
	return dbURL
}

// Pool returns a pool on dbURL that is closed when the test ends.
func Pool(t testing.TB, dbURL string, configure ...func(*pgxpool.Config)) *pgxpool.Pool {
	t.Helper()
	config, err := pgxpool.ParseConfig(dbURL)
	check(t, err)
	for _, fn := range configure {
		fn(config)
	}
	pool, err := pgxpool.NewWithConfig(context.Background(), config)
	check(t, err)
	t.Cleanup(pool.Close)
	return pool
}

// Cluster starts a cluster for this test alone, with settings given as "name=value".
// Its URL names an empty database.
func Cluster(t testing.TB, settings ...string) *Server {
	t.Helper()
	server, err := Start(t.Context(), Config{Settings: settings})
	return closeLater(t, server, err)
}

// PgBouncer returns the URL of a pooler from [StartPgBouncer] that ends with the test.
func PgBouncer(t testing.TB, dbURL string, settings ...string) string {
	t.Helper()
	server, err := StartPgBouncer(t.Context(), dbURL, settings...)
	return closeLater(t, server, err).URL
}

// NewProxy returns a proxy to dbURL that ends with the test.
func NewProxy(t testing.TB, dbURL string) *Proxy {
	t.Helper()
	proxy, err := StartProxy(dbURL)
	check(t, err)
	// The context ends before any clean-up runs, so a pool that closes first meets no black hole.
	context.AfterFunc(t.Context(), func() {
		proxy.change(func() {
			for l := range proxy.links {
				if l.held || proxy.replies.held {
					proxy.drop(l)
				}
			}
			proxy.requests.held, proxy.replies.held, proxy.bitsPerSecond = false, false, 0
		})
	})
	t.Cleanup(proxy.Close)
	return proxy
}

func closeLater(t testing.TB, server *Server, err error) *Server {
	t.Helper()
	check(t, err)
	t.Cleanup(func() { check(t, server.Close()) })
	return server
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal("pgtest:", err)
	}
}
