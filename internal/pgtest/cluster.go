package pgtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
)

const maxConnections = "max_connections=400"

var errNotOwn = errors.New("pgtest: only a cluster made by Start can be controlled")

// Config describes a throwaway cluster. The zero value suits tests.
type Config struct {
	// Durable leaves fsync and full-page writes on. Without it commits survive [Server.Stop],
	// but not a crash of the machine.
	Durable bool
	// Vector picks binaries for which "create extension vector" works.
	Vector bool
	// Settings are PostgreSQL settings, each as "name=value", without quotes.
	Settings []string
}

type cluster struct {
	*sandbox
	bin      string
	port     string
	postgres *daemon // nil while stopped
}

// Start makes a cluster from local binaries: those in PGWORK_PG_BIN, else on PATH, else in
// Debian's directories, else those that make installed. It trusts every role on loopback.
func Start(ctx context.Context, cfg Config) (*Server, error) {
	bin, err := findPostgres(ctx, cfg.Vector)
	if err != nil {
		return nil, err
	}
	settings := []string{"listen_addresses=127.0.0.1", "unix_socket_directories=", maxConnections}
	if !cfg.Durable {
		settings = append(settings, "fsync=off", "full_page_writes=off")
	}
	return newCluster(ctx, bin, slices.Concat(settings, cfg.Settings),
		"initdb", "--username=postgres", "--auth=trust", "--encoding=UTF8", "--locale=C", "--no-sync")
}

// newCluster fills a data directory with program, adds settings and starts a server on it.
func newCluster(ctx context.Context, bin string, settings []string, program string, args ...string) (*Server, error) {
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	box, err := newSandbox()
	if err != nil {
		return nil, err
	}
	c := &cluster{sandbox: box, bin: bin, port: port}
	s := &Server{
		URL:     "postgres://postgres@127.0.0.1:" + port + "/postgres?sslmode=disable",
		cluster: c,
		close:   func() error { c.stop(); return box.remove() },
	}
	err = box.run(ctx, filepath.Join(bin, program), append(args, "--pgdata=data")...)
	if err == nil {
		err = c.configure(settings)
	}
	if err == nil {
		err = s.Restart(ctx)
	}
	if err != nil {
		return nil, errors.Join(err, s.Close())
	}
	return s, nil
}

// configure appends to postgresql.conf, which ALTER SYSTEM can override and a standby inherits.
func (c *cluster) configure(settings []string) error {
	path := filepath.Join(c.dir, "data", "postgresql.conf")
	conf, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	for _, setting := range settings {
		name, value, ok := strings.Cut(setting, "=")
		if !ok {
			return fmt.Errorf("pgtest: setting %q is not name=value", setting)
		}
		conf = fmt.Appendf(conf, "%s = '%s'\n", name, strings.ReplaceAll(value, "'", "''"))
	}
	return os.WriteFile(path, conf, 0o600)
}

func (c *cluster) stop() {
	if c.postgres != nil {
		c.postgres.stop()
		c.postgres = nil
	}
}

// Stop ends the cluster at once, with no checkpoint, as a crash would.
func (s *Server) Stop() error {
	if s.cluster == nil {
		return errNotOwn
	}
	s.cluster.stop()
	return nil
}

// Restart stops the cluster as [Server.Stop] does, if it is running, and starts it at the same URL.
// It returns once the cluster has recovered and takes connections.
func (s *Server) Restart(ctx context.Context) error {
	err := s.Stop()
	if err != nil {
		return err
	}
	c := s.cluster
	c.postgres, err = c.serve(ctx, s.URL, "QUIT", filepath.Join(c.bin, "postgres"), "-D", "data", "-p", c.port)
	return err
}

// AsyncStandby starts a standby of s, which the caller closes. Commits on s don't wait for it, so it
// misses those that are made while it is stopped. To lose them: [Server.CatchUp], Stop the standby,
// commit, Stop s, and then Restart and Promote the standby.
func (s *Server) AsyncStandby(ctx context.Context) (*Server, error) {
	if s.cluster == nil {
		return nil, errNotOwn
	}
	return newCluster(ctx, s.cluster.bin, nil,
		"pg_basebackup", "--dbname="+s.URL, "--write-recovery-conf", "--checkpoint=fast", "--no-sync")
}

// CatchUp waits until a standby has replayed all that its primary has committed so far.
func (s *Server) CatchUp(ctx context.Context, primary *Server) error {
	conn, err := pgx.Connect(ctx, primary.URL)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	var position string
	if err := conn.QueryRow(ctx, "select pg_current_wal_flush_lsn()::text").Scan(&position); err != nil {
		return err
	}
	return execSQL(ctx, s.URL,
		"do $$ begin while pg_last_wal_replay_lsn() < '"+position+"' loop perform pg_sleep(0.01); end loop; end $$")
}

// Standby starts a synchronous standby of s, which the caller closes. Once it returns, a commit
// on s waits until the standby has it.
func (s *Server) Standby(ctx context.Context) (*Server, error) {
	standby, err := s.AsyncStandby(ctx)
	if err != nil {
		return nil, err
	}
	if err := s.requireStandby(ctx); err != nil {
		return nil, errors.Join(err, standby.Close())
	}
	return standby, nil
}

func (s *Server) requireStandby(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	err := execSQL(ctx, s.URL, "alter system set synchronous_standby_names = '*'", "select pg_reload_conf()")
	if err != nil {
		return err
	}
	// The loop can't be in SQL, since a session takes up new settings only between statements.
	const inSync = "do $$ begin assert exists (select from pg_stat_replication where sync_state = 'sync'); end $$"
	for execSQL(ctx, s.URL, inSync) != nil {
		if ctx.Err() != nil {
			return fmt.Errorf("waiting for the standby: %w", ctx.Err())
		}
		time.Sleep(10 * time.Millisecond)
	}
	// It is the checkpointer that tells sessions to wait, so have it wake and see the setting.
	return execSQL(ctx, s.URL, "checkpoint")
}

// Promote makes a standby a primary that waits for no standby, and returns when it takes writes.
func (s *Server) Promote(ctx context.Context) error {
	if s.cluster == nil {
		return errNotOwn
	}
	return execSQL(ctx, s.URL,
		"alter system reset synchronous_standby_names",
		"select pg_reload_conf()",
		"do $$ begin assert pg_promote(), 'promotion timed out'; end $$")
}

// Log returns what the cluster has logged so far, and nothing for any other server.
func (s *Server) Log() string {
	if s.cluster == nil {
		return ""
	}
	return s.cluster.log()
}
