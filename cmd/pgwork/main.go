// Command pgwork sets up, inspects and mends a pgwork queue. See docs/cli.md.
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"runtime/debug"
	"syscall"

	"github.com/urfave/cli/v3"
)

func main() {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	context.AfterFunc(ctx, stop) // a second signal ends the process
	os.Exit(run(ctx, os.Args, os.Stdin, os.Stdout, os.Stderr))
}

// run is the whole program. It returns the exit code.
func run(ctx context.Context, args []string, stdin io.Reader, stdout, stderr io.Writer) int {
	root := rootCommand()
	root.Reader, root.Writer, root.ErrWriter = stdin, stdout, stderr
	err := root.Run(ctx, args)
	if err != nil {
		_, _ = fmt.Fprintln(stderr, "pgwork:", describe(err))
	}
	return exitCode(err)
}

func rootCommand() *cli.Command {
	root := &cli.Command{
		Name:  "pgwork",
		Usage: "set up, inspect and mend a PostgreSQL job queue",
		Description: `Connects to --database-url or DATABASE_URL, and otherwise by PGHOST, PGDATABASE and the other
variables that psql reads. Start with "pgwork migrate". When something is stuck, try "pgwork doctor".`,
		Flags: []cli.Flag{
			&cli.StringFlag{
				Name: "database-url", Aliases: []string{"d"}, Sources: cli.EnvVars("DATABASE_URL"), HideDefault: true,
				Usage: "connection `URL`, or key=value settings",
			},
			&cli.StringFlag{Name: "schema", Value: "pgwork", Sources: cli.EnvVars("PGWORK_SCHEMA"), Usage: "the queue's `SCHEMA`"},
			&cli.BoolFlag{Name: "json", Usage: "print JSON, one object a line"},
		},
		Commands: []*cli.Command{
			migrateCommand(), addCommand(), statsCommand(), jobsCommand(), showCommand(),
			retryCommand(), cancelCommand(), deleteCommand(), pauseCommand(), resumeCommand(), limitCommand(),
			workersCommand(), lanesCommand(), schedulesCommand(), dashboardCommand(), doctorCommand(), importCommand(),
		},
		Action:                          unknownCommand,
		EnableShellCompletion:           true,
		ConfigureShellCompletionCommand: func(cmd *cli.Command) { cmd.Hidden = false },
		ExitErrHandler:                  func(context.Context, *cli.Command, error) {}, // run reports it
	}
	if build, ok := debug.ReadBuildInfo(); ok {
		root.Version = build.Main.Version
	}
	_ = root.Walk(func(cmd *cli.Command) error {
		cmd.DisableSliceFlagSeparator = true // names may hold commas
		cmd.OnUsageError = func(_ context.Context, cmd *cli.Command, err error, _ bool) error {
			return usagef("%v (see \"%s --help\")", err, cmd.FullName())
		}
		return nil
	})
	return root
}

func unknownCommand(_ context.Context, cmd *cli.Command) error {
	if !cmd.Args().Present() {
		return cli.ShowRootCommandHelp(cmd)
	}
	name := cmd.Args().First()
	return usagef("there is no command %q: did you mean %q? (see \"pgwork --help\")", name, cli.SuggestCommand(cmd.Commands, name))
}

// atMostArgs refuses arguments that the command would otherwise ignore.
func atMostArgs(n int) cli.ArgValidatorFunc {
	return func(_ context.Context, cmd *cli.Command) error {
		if cmd.NArg() > n {
			return usagef("unexpected argument %q (see \"%s --help\")", cmd.Args().Get(n), cmd.FullName())
		}
		return nil
	}
}
