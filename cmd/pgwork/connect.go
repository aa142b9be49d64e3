package main

import (
	"cmp"
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgxpool"
	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
)

// withQueue makes an action that runs with the queue that the global flags name.
func withQueue(action func(context.Context, *cli.Command, *pgwork.Queue) error) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) error {
		pool, err := newPool(ctx, cmd.Root().String("database-url"))
		if err != nil {
			return err
		}
		defer pool.Close()
		q, err := pgwork.New(pool, &pgwork.Options{Schema: cmd.Root().String("schema")})
		if err != nil {
			return err
		}
		return action(ctx, cmd, q)
	}
}

// newPool returns a pool that connects on first use. The PG variables fill in what url leaves out.
func newPool(ctx context.Context, url string) (*pgxpool.Pool, error) {
	config, err := pgxpool.ParseConfig(url)
	// In a malformed URL, part of the password can pass for any other part, so nothing of it is repeated.
	hasPassword := strings.Contains(url, "@") || strings.Contains(strings.ToLower(url), "password")
	if hasPassword && (err != nil || strings.Contains(config.ConnConfig.Host+config.ConnConfig.Database, "@") && !strings.Contains(url, "%40")) {
		return nil, usagef("the database URL is not valid: write postgres://user:password@host:port/database, " +
			"percent-encode any of @ : / ? # %% in the password, and check the settings after the ?")
	} else if err != nil {
		return nil, usageError{fmt.Errorf("reading the connection settings: %w", err)}
	}
	conn := config.ConnConfig
	conn.ConnectTimeout = cmp.Or(conn.ConnectTimeout, 10*time.Second)
	conn.RuntimeParams["application_name"] = cmp.Or(conn.RuntimeParams["application_name"], "pgwork-cli")
	if conn.DefaultQueryExecMode == pgx.QueryExecModeCacheStatement {
		conn.DefaultQueryExecMode = pgx.QueryExecModeExec // works behind any pooler
	}
	return pgxpool.NewWithConfig(ctx, config)
}
