package main

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

func limitCommand() *cli.Command {
	return &cli.Command{
		Name:  "limit",
		Usage: "list limits, or set or remove the limit of a task or group",
		Description: `A new limit replaces the whole of the old one, and holds over all workers:

    pgwork limit --task send_email --rate 100 --per 1m
    pgwork limit --group 'tenant:*' --concurrency 5
    pgwork limit --task send_email --remove`,
		ArgValidator: atMostArgs(0),
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "task", Aliases: []string{"t"}, OnlyOnce: true, Usage: "the `TASK` to limit"},
			&cli.StringFlag{Name: "group", OnlyOnce: true, Usage: "the `GROUP` to limit; a final * limits each match apart"},
			&cli.IntFlag{Name: "concurrency", Config: decimal, HideDefault: true, Usage: "`NUMBER` of jobs that may run at once"},
			&cli.IntFlag{Name: "rate", Config: decimal, HideDefault: true, Usage: "`NUMBER` of jobs that may start in any window of --per"},
			&cli.StringFlag{Name: "per", Value: "1s", Usage: "the rate's window, a `DURATION`"},
			&cli.BoolFlag{Name: "remove", Usage: "remove the limit"},
		},
		Action: withQueue(limit),
	}
}

var limitListing = listing[admin.Limit]{
	none:   "No limits.",
	header: []string{"SCOPE", "NAME", "CONCURRENCY", "RATE", "RUNNING"},
	row: func(l admin.Limit) []string {
		return []string{l.Scope, l.Name, nonzero(l.Concurrency), rate(l.Rate, l.Per), nonzero(l.Running)}
	},
}

func rate(jobs int, per time.Duration) string {
	if jobs == 0 {
		return ""
	}
	return strconv.Itoa(jobs) + " per " + per.String()
}

func limit(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
	if !slices.ContainsFunc(cmd.Flags, func(f cli.Flag) bool { return f.IsSet() }) {
		return printList(cmd, limitListing, everyPage(ctx, admin.New(q).Limits))
	}
	l, err := readLimit(cmd)
	if err != nil {
		return err
	}
	scope, set := "task", q.LimitTask
	if cmd.IsSet("group") {
		scope, set = "group", q.LimitGroup
	}
	name := cmd.String(scope)
	if err := set(ctx, q.Pool(), name, l); err != nil {
		return err
	}
	var rule string
	switch {
	case l.Concurrency > 0 && l.Rate > 0:
		rule = fmt.Sprintf("is limited to %d at once and %s", l.Concurrency, rate(l.Rate, l.Per))
	case l.Concurrency > 0:
		rule = fmt.Sprintf("is limited to %d at once", l.Concurrency)
	case l.Rate > 0:
		rule = "is limited to " + rate(l.Rate, l.Per)
	default:
		rule = "has no limit of its own"
	}
	return report(cmd, admin.Limit{Scope: scope, Name: name, Concurrency: l.Concurrency, Rate: l.Rate, Per: l.Per},
		"The %s %s %s.", scope, name, rule)
}

func readLimit(cmd *cli.Command) (l pgwork.Limit, err error) {
	l = pgwork.Limit{Concurrency: cmd.Int("concurrency"), Rate: cmd.Int("rate")}
	switch {
	case cmd.IsSet("task") == cmd.IsSet("group"):
		return l, usagef("give one of --task and --group")
	case cmd.IsSet("concurrency") && l.Concurrency < 1 || cmd.IsSet("rate") && l.Rate < 1:
		return l, usagef(`a limit is 1 or more: to stop a task, use "pgwork pause"`)
	case cmd.Bool("remove") == (l != pgwork.Limit{}):
		return l, usagef("give --concurrency, --rate or both, or else --remove")
	case cmd.IsSet("per") && l.Rate == 0:
		return l, usagef("--per needs --rate")
	case l.Rate > 0:
		l.Per, err = parseDuration(cmd.String("per"))
	}
	return l, err
}
