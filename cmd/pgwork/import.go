package main

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/internal/importer"
)

func importCommand() *cli.Command {
	return &cli.Command{
		Name:  "import",
		Usage: "move unfinished jobs here from graphile-worker or River",
		Commands: []*cli.Command{
			importFrom("graphile-worker", "graphile_worker", importer.Graphile),
			importFrom("river", "the search path", importer.River),
		},
		Action: func(context.Context, *cli.Command) error {
			return usagef(`say where the jobs are: "pgwork import graphile-worker" or "pgwork import river"`)
		},
	}
}

func importFrom(name, defaultSchema string, source func(schema string) importer.Source) *cli.Command {
	return &cli.Command{
		Name:  name,
		Usage: "move unfinished jobs out of " + name + "'s tables in this database",
		Description: `Running jobs stay where they are. It is safe to interrupt, and to run again.
See docs/from-` + name + `.md.`,
		ArgValidator: atMostArgs(0),
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "from-schema", Usage: "the `SCHEMA` of its tables", DefaultText: defaultSchema},
			&cli.BoolFlag{Name: "dry-run", Usage: "count what would move and what would stay, and change nothing"},
		},
		Action: withQueue(func(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
			plan, err := importer.NewPlan(ctx, q, source(cmd.String("from-schema")))
			if err != nil {
				return err
			} else if cmd.Bool("dry-run") {
				return reportImport(cmd, plan, importer.Result{Moved: plan.Tasks})
			}
			bar := newProgress(cmd, "moving", int64(max(plan.Len(), 1)))
			result, err := plan.Run(ctx, func(jobs int) { _ = bar.Add(jobs) })
			_ = bar.Finish()
			return errors.Join(reportImport(cmd, plan, result), err)
		}),
	}
}

func reportImport(cmd *cli.Command, plan *importer.Plan, r importer.Result) error {
	if cmd.Bool("json") {
		return printJSON(cmd.Root().Writer, map[string]any{
			"dry_run": cmd.Bool("dry-run"), "moved": r.Moved, "staying": plan.Staying, "without_key": r.Keyless, "missed": r.Missed,
		})
	}
	var err error
	if len(r.Moved) > 0 {
		err = printList(cmd, listing[string]{
			header: []string{"TASK", "JOBS"},
			row:    func(task string) []string { return []string{task, fmt.Sprint(r.Moved[task])} },
		}, each(slices.Sorted(maps.Keys(r.Moved)), nil))
	}
	say := func(format string, a ...any) { err = errors.Join(err, report(cmd, nil, format, a...)) }

	moved, stays, total := "Moved", "Left behind", 0
	if cmd.Bool("dry-run") {
		moved, stays = "Would move", "Would leave behind"
	}
	for _, jobs := range r.Moved {
		total += jobs
	}
	say("%s %s.", moved, plural(total, "job"))
	if r.Keyless > 0 {
		say("%s moved without a key, because a job here already had it.", plural(r.Keyless, "job"))
	}
	for _, reason := range slices.Sorted(maps.Keys(plan.Staying)) {
		say("%s %s: %s.", stays, plural(plan.Staying[reason], "job"), reason)
	}
	if r.Missed > 0 {
		say("Passed over %s started, removed or locked meanwhile: run the import again.", plural(r.Missed, "job"))
	}
	return err
}
