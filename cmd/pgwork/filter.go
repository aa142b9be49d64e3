package main

import (
	"cmp"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

func filterFlags(others ...cli.Flag) []cli.Flag {
	return append([]cli.Flag{
		&cli.StringSliceFlag{Name: "task", Aliases: []string{"t"}, Usage: "jobs of this `TASK`"},
		&cli.StringSliceFlag{
			Name: "state", Aliases: []string{"s"},
			Usage: "jobs in this `STATE`: scheduled, blocked, ready, running, succeeded, dead or canceled",
		},
		&cli.StringFlag{Name: "error", OnlyOnce: true, Usage: "jobs whose last error contains this `TEXT`, in any letter case"},
		&cli.StringSliceFlag{Name: "lane", Usage: "jobs in this `LANE`"},
		&cli.StringSliceFlag{Name: "group", Usage: "jobs of this `GROUP`"},
		&cli.StringSliceFlag{Name: "key", Usage: "jobs with this `KEY`"},
		&cli.StringSliceFlag{Name: "meta", Usage: "jobs with this `KEY=VALUE` in their metadata"},
		&cli.StringFlag{Name: "since", OnlyOnce: true, Usage: "jobs enqueued since a `TIME`, such as 2027-01-31, or 2h for that long ago"},
		&cli.StringFlag{Name: "before", OnlyOnce: true, Usage: "jobs enqueued before a `TIME`"},
	}, others...)
}

// readFilter reads filterFlags, and takes the arguments as ids.
func readFilter(cmd *cli.Command) (admin.Filter, error) {
	for _, name := range []string{"error", "since", "before"} {
		if cmd.IsSet(name) && cmd.String(name) == "" { // an unset shell variable must not widen a delete
			return admin.Filter{}, usagef("--%s is empty", name)
		}
	}
	list := func(name string) []string {
		if !cmd.IsSet(name) {
			return nil
		}
		return append([]string{}, cmd.StringSlice(name)...)
	}
	f := admin.Filter{Tasks: list("task"), Lanes: list("lane"), Groups: list("group"), Keys: list("key"), ErrorContains: cmd.String("error")}
	if cmd.IsSet("state") {
		for state := range strings.SplitSeq(strings.Join(list("state"), ","), ",") {
			f.States = append(f.States, pgwork.State(strings.ToLower(strings.TrimSpace(state))))
		}
	}
	var errs [4]error
	f.IDs, errs[0] = parseIDs(cmd.Args().Slice())
	f.Meta, errs[1] = parsePairs(list("meta"))
	f.CreatedSince, errs[2] = parseTimeOrAge(cmd.String("since"))
	f.CreatedBefore, errs[3] = parseTimeOrAge(cmd.String("before"))
	return f, cmp.Or(errs[:]...)
}
