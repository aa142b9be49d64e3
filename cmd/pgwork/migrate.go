package main

import (
	"context"
	"io"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
)

func migrateCommand() *cli.Command {
	return &cli.Command{
		Name:         "migrate",
		Usage:        "create the queue's schema, or bring it up to date",
		ArgValidator: atMostArgs(0),
		Flags:        []cli.Flag{&cli.BoolFlag{Name: "sql", Aliases: []string{"print"}, Usage: "print the SQL instead, without connecting"}},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			if !cmd.Bool("sql") {
				return withQueue(migrate)(ctx, cmd)
			}
			script, err := pgwork.MigrationSQL(cmd.String("schema"))
			if err == nil {
				_, err = io.WriteString(cmd.Root().Writer, script)
			}
			return err
		},
	}
}

func migrate(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
	if err := q.Migrate(ctx); err != nil {
		return err
	}
	return report(cmd, map[string]string{"schema": q.Schema()}, "Schema %q is up to date.", q.Schema())
}
