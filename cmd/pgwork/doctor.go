package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

var errUnhealthy = errors.New("the doctor found problems")

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:         "doctor",
		Usage:        "look for what commonly ails a queue, and name the cure",
		ArgValidator: atMostArgs(0),
		Flags: []cli.Flag{
			&cli.DurationFlag{Name: "snapshot-age", Value: 5 * time.Minute, Usage: "report transactions open for longer than `DURATION`"},
		},
		Action: withQueue(doctor),
	}
}

func doctor(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
	checks, err := admin.New(q).Doctor(ctx, &admin.DoctorOptions{SnapshotAge: cmd.Duration("snapshot-age")})
	if slices.ContainsFunc(checks, func(c admin.Check) bool { return len(c.Problems) > 0 }) {
		err = cmp.Or(err, errUnhealthy)
	}
	if cmd.Bool("json") {
		return printList(cmd, listing[admin.Check]{}, each(checks, err))
	}
	var text strings.Builder
	for _, check := range checks {
		if len(check.Problems) == 0 {
			fmt.Fprintf(&text, "ok       %s\n", check.Name)
		}
		for _, p := range check.Problems {
			fmt.Fprintf(&text, "PROBLEM  %s: %s\n         cure: %s\n", check.Name, safe(p.Cause), safe(p.Cure))
		}
	}
	_, writeErr := io.WriteString(cmd.Root().Writer, text.String())
	return cmp.Or(err, writeErr)
}
