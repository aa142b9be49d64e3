package pgtest_test

import (
	"bufio"
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/internal/pgtest"
)

func TestMain(m *testing.M) {
	if os.Getenv("PGTEST_VICTIM") != "" {
		server, err := pgtest.Start(context.Background(), pgtest.Config{})
		if err != nil {
			panic(err)
		}
		fmt.Println(server.URL)
		time.Sleep(time.Minute)
		panic(server.Close())
	}
	pgtest.Main(m)
}

func connect(t *testing.T, dbURL string) *pgx.Conn {
	t.Helper()
	conn, err := pgx.Connect(t.Context(), dbURL)
	require.NoError(t, err)
	t.Cleanup(func() { conn.Close(context.Background()) })
	return conn
}

// query runs statements and returns the last one's first value.
func query(t *testing.T, conn *pgx.Conn, sql string) string {
	t.Helper()
	results, err := conn.PgConn().Exec(t.Context(), sql).ReadAll()
	require.NoError(t, err)
	return string(results[len(results)-1].Rows[0][0])
}

func refuses(t *testing.T, dbURL string) bool {
	conn, err := pgx.Connect(t.Context(), dbURL)
	if err == nil {
		conn.Close(t.Context())
	}
	return err != nil
}

func TestDatabaseIsDropped(t *testing.T) {
	t.Parallel()
	var dbURL string
	t.Run("user", func(t *testing.T) {
		dbURL = pgtest.Database(t)
		require.NoError(t, pgtest.Pool(t, dbURL).Ping(t.Context()))
	})
	_, err := pgx.Connect(t.Context(), dbURL)
	require.ErrorContains(t, err, "does not exist")
}

func TestFindUsesDatabaseURL(t *testing.T) {
	dbURL := pgtest.Database(t)
	t.Setenv("DATABASE_URL", dbURL)
	server, err := pgtest.Find(t.Context())
	require.NoError(t, err)
	require.Equal(t, dbURL, server.URL)
	require.Error(t, server.Stop())
	require.NoError(t, server.Close())

	t.Setenv("DATABASE_URL", "not a URL")
	_, err = pgtest.Find(t.Context())
	require.ErrorContains(t, err, "DATABASE_URL: want a URL")
}

func TestBadSettingIsNamed(t *testing.T) {
	t.Parallel()
	_, err := pgtest.Start(t.Context(), pgtest.Config{Settings: []string{"no_such_setting=1"}})
	require.ErrorContains(t, err, "no_such_setting")
}

func TestCrashAndFailover(t *testing.T) {
	t.Parallel()
	primary := pgtest.Cluster(t, "work_mem=7MB")
	require.Equal(t, "7MB", query(t, connect(t, primary.URL), "create table t as select 1 n; show work_mem"))
	require.NoError(t, primary.Restart(t.Context()))
	require.Contains(t, primary.Log(), "automatic recovery")

	standby, err := primary.Standby(t.Context())
	require.NoError(t, err)
	defer standby.Close()
	proxy := pgtest.NewProxy(t, primary.URL)
	query(t, connect(t, proxy.URL), "insert into t values (2) returning n")
	require.NoError(t, primary.Stop())
	require.True(t, refuses(t, proxy.URL))
	require.NoError(t, standby.Promote(t.Context()))
	require.NoError(t, proxy.Retarget(standby.URL))
	require.Equal(t, "7", query(t, connect(t, proxy.URL), "insert into t values (4); select sum(n) from t"))
}

func TestNothingOutlivesAKilledProcess(t *testing.T) {
	t.Parallel()
	victim := exec.CommandContext(t.Context(), os.Args[0])
	victim.Env = append(os.Environ(), "PGTEST_VICTIM=1")
	out, err := victim.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, victim.Start())
	dbURL, err := bufio.NewReader(out).ReadString('\n')
	require.NoError(t, err)
	dbURL = strings.TrimSpace(dbURL)
	dir := filepath.Dir(query(t, connect(t, dbURL), "show data_directory"))
	require.DirExists(t, dir)

	require.NoError(t, victim.Process.Kill())
	require.Error(t, victim.Wait())
	require.Eventually(t, func() bool {
		_, err := os.Stat(dir)
		return os.IsNotExist(err) && refuses(t, dbURL)
	}, time.Minute, 10*time.Millisecond)
}

func TestVectorCluster(t *testing.T) {
	t.Parallel()
	server, err := pgtest.Start(t.Context(), pgtest.Config{Vector: true})
	require.NoError(t, err)
	t.Cleanup(func() { require.NoError(t, server.Close()) })
	conn := connect(t, server.URL)
	require.Equal(t, "5", query(t, conn, "create extension vector; select '[0,0]'::vector <-> '[3,4]'"))
}

func TestPgBouncerSharesABackend(t *testing.T) {
	t.Parallel()
	pooled := pgtest.PgBouncer(t, pgtest.Database(t), "default_pool_size=1")
	first, second := connect(t, pooled), connect(t, pooled)
	require.Equal(t, query(t, first, "select pg_backend_pid()"), query(t, second, "select pg_backend_pid()"))
}

func TestProxy(t *testing.T) {
	t.Parallel()
	dbURL := pgtest.Database(t)
	proxy := pgtest.NewProxy(t, dbURL)
	listener, other := connect(t, proxy.URL), connect(t, proxy.URL)
	requireHeld := func(conn *pgx.Conn, meanwhile func()) {
		t.Helper()
		answer := make(chan error, 1)
		go func() { answer <- conn.Ping(t.Context()) }()
		meanwhile()
		require.Never(t, func() bool { return len(answer) > 0 }, 100*time.Millisecond, 10*time.Millisecond)
		proxy.Restore()
		require.NoError(t, <-answer)
	}

	query(t, listener, "LISTEN news; select 1")
	require.Equal(t, 1, proxy.BlackholeSenders("listen "))
	requireHeld(listener, func() { query(t, other, "select 1") })
	proxy.Blackhole()
	requireHeld(other, func() {})

	proxy.Delay(50 * time.Millisecond)
	start := time.Now()
	query(t, other, "select 1")
	require.GreaterOrEqual(t, time.Since(start), 50*time.Millisecond)
	proxy.Delay(0)

	proxy.BlackholeReplies()
	lost := other.PgConn().Exec(t.Context(), "create table arrived ()")
	direct := pgtest.Pool(t, dbURL)
	require.Eventually(t, func() bool {
		_, err := direct.Exec(t.Context(), "table arrived")
		return err == nil
	}, time.Minute, 10*time.Millisecond)
	proxy.Cut()
	require.Error(t, lost.Close())
	require.True(t, refuses(t, proxy.URL))
	proxy.Restore()
	require.False(t, refuses(t, proxy.URL))
}

func TestProxyLimitsBandwidth(t *testing.T) {
	t.Parallel()
	proxy := pgtest.NewProxy(t, pgtest.Database(t))
	conn := connect(t, proxy.URL)
	proxy.Limit(8_000_000)
	text, start := strings.Repeat("x", 100_000), time.Now()
	require.Equal(t, text, query(t, conn, "select '"+text+"'"))
	require.GreaterOrEqual(t, time.Since(start), 200*time.Millisecond)
}

func TestAsyncStandbyMissesCommits(t *testing.T) {
	t.Parallel()
	primary := pgtest.Cluster(t)
	standby, err := primary.AsyncStandby(t.Context())
	require.NoError(t, err)
	defer standby.Close()
	conn := connect(t, primary.URL)
	query(t, conn, "create table t as select 1 n; table t")
	require.NoError(t, standby.CatchUp(t.Context(), primary))
	require.NoError(t, standby.Stop())
	query(t, conn, "insert into t values (2) returning n")
	require.NoError(t, primary.Stop())
	require.NoError(t, standby.Restart(t.Context()))
	require.NoError(t, standby.Promote(t.Context()))
	require.Equal(t, "1", query(t, connect(t, standby.URL), "select sum(n) from t"))
}
