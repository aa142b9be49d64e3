package main

import (
	"context"
	"fmt"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
)

// scriptLayouts wrap the script. Goose ends a statement at every semicolon unless it is told otherwise.
var scriptLayouts = map[string]string{
	"plain": "%s",
	"goose": "-- +goose Up\n-- +goose StatementBegin\n%s-- +goose StatementEnd\n",
}

func migrateCommand() *cli.Command {
	return &cli.Command{
		Name:         "migrate",
		Usage:        "create the queue's schema, or bring it up to date",
		ArgValidator: atMostArgs(0),
		Flags: []cli.Flag{
			&cli.BoolFlag{Name: "sql", Aliases: []string{"print"}, Usage: "print the SQL instead, without connecting"},
			&cli.StringFlag{Name: "format", Value: "plain", Usage: "with --sql, the `FORMAT` of the file: plain or goose"},
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			layout, known := scriptLayouts[cmd.String("format")]
			switch {
			case !known:
				return usagef("--format is %q, and must be plain or goose", cmd.String("format"))
			case cmd.IsSet("format") && !cmd.Bool("sql"):
				return usagef("--format needs --sql")
			case !cmd.Bool("sql"):
				return withQueue(migrate)(ctx, cmd)
			}
			script, err := pgwork.MigrationSQL(cmd.String("schema"))
			if err == nil {
				_, err = fmt.Fprintf(cmd.Root().Writer, layout, script)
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
