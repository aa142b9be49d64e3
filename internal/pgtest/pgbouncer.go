package pgtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"
)

const pgbouncerConfig = `[databases]
* = %s
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = %s
unix_socket_dir =
auth_type = any
pool_mode = transaction
max_client_conn = 400
%s
`

// StartPgBouncer starts PgBouncer in transaction mode in front of dbURL. Every client becomes
// dbURL's user. Settings are further lines for its [pgbouncer] section, as "name=value".
//
// Before version 1.21 it can't carry named prepared statements, so clients should add
// default_query_exec_mode to the URL or set it in their config.
func StartPgBouncer(ctx context.Context, dbURL string, settings ...string) (*Server, error) {
	program, err := Program("pgbouncer")
	if err != nil {
		return nil, err
	}
	target, err := pgconn.ParseConfig(dbURL)
	if err != nil {
		return nil, err
	}
	port, err := freePort()
	if err != nil {
		return nil, err
	}
	pooledURL, err := viaLoopback(dbURL, "127.0.0.1:"+port)
	if err != nil {
		return nil, err
	}
	quote := strings.NewReplacer("'", "''").Replace
	route := fmt.Sprintf("host='%s' port=%d user='%s'", quote(target.Host), target.Port, quote(target.User))
	if target.Password != "" {
		route += fmt.Sprintf(" password='%s'", quote(target.Password))
	}

	box, err := newSandbox()
	if err != nil {
		return nil, err
	}
	ini := filepath.Join(box.dir, "pgbouncer.ini")
	config := fmt.Appendf(nil, pgbouncerConfig, route, port, strings.Join(settings, "\n"))
	if err := errors.Join(os.WriteFile(ini, config, 0o600), chownToServerUser(ini)); err != nil {
		return nil, errors.Join(err, box.remove())
	}
	pooler, err := box.serve(ctx, pooledURL, "KILL", program, ini)
	if err != nil {
		return nil, errors.Join(err, box.remove())
	}
	return &Server{URL: pooledURL, close: func() error { pooler.stop(); return box.remove() }}, nil
}
