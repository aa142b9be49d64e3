package main

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

func showCommand() *cli.Command {
	return &cli.Command{
		Name:         "show",
		Usage:        "show a job: what it waits for, its payload, errors, steps, parents and children",
		ArgsUsage:    "ID",
		ArgValidator: atMostArgs(1),
		Action:       withQueue(show),
	}
}

func show(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
	ids, err := parseIDs(cmd.Args().Slice())
	if err != nil {
		return err
	} else if ids == nil {
		return usagef(`name a job by its id, which "pgwork jobs" lists`)
	}
	detail, err := admin.New(q).Detail(ctx, ids[0])
	if err != nil {
		return explainMissing(err)
	} else if cmd.Bool("json") {
		return printJSON(cmd.Root().Writer, detail)
	}
	var s fieldWriter
	s.job(detail)
	_, err = io.WriteString(cmd.Root().Writer, s.String())
	return err
}

// fieldWriter lays out labeled values.
type fieldWriter struct{ strings.Builder }

// field leaves out an empty value, and indents every line of a long one, so that none can pass for a label.
func (s *fieldWriter) field(label, value string) {
	for line := range strings.Lines(strings.ReplaceAll(value, "\t", "    ")) {
		fmt.Fprintf(s, "%-10s %s\n", label, safe(strings.TrimRight(line, "\r\n")))
		label = ""
	}
}

func (s *fieldWriter) job(d *admin.Detail) {
	j := d.Job
	s.field("Job", fmt.Sprint(j.ID))
	s.field("Task", j.Task)
	s.field("State", string(j.State))
	s.field("", d.Why)
	s.field("Worker", d.Worker)
	s.field("Attempt", attempts(j))
	s.field("Priority", nonzero(j.Priority))
	s.field("Lane", j.Lane)
	s.field("Group", j.Group)
	s.field("Key", j.Key)
	s.field("Created", timestamp(j.CreatedAt))
	s.field("Tick", timestamp(j.Tick))
	s.field("Run at", timestamp(j.RunAt))
	s.field("Finished", timestamp(j.FinishedAt))
	for _, key := range slices.Sorted(maps.Keys(j.Meta)) {
		s.field("Meta", key+"="+j.Meta[key])
	}
	s.field("Payload", readable(j.RawPayload))
	s.field("Result", readable(j.Result))
	for _, e := range j.Errors {
		s.field("Error", fmt.Sprintf("attempt %d, %s\n%s", e.Attempt, timestamp(e.At), e.Error))
	}
	addSome(s, "Step", d.Steps, func(step admin.Step) string { return step.Name + " = " + shorten(step.Result, 200) })
	relative := func(j *pgwork.JobInfo) string { return fmt.Sprintf("%d %s (%s)", j.ID, j.Task, j.State) }
	addSome(s, "Waits for", d.Parents, relative)
	addSome(s, "Holds up", d.Children, relative)
}

func addSome[T any](s *fieldWriter, label string, some admin.Some[T], text func(T) string) {
	for _, item := range some.Items {
		s.field(label, text(item))
	}
	if some.More {
		s.field(label, "and more")
	}
}

// readable indents JSON, or cuts it if it is too long to read.
func readable(value json.RawMessage) string {
	const maxShown = 8192
	if len(value) > maxShown {
		return fmt.Sprintf("%s\n(%d bytes: --json prints them all)", shorten(string(value), maxShown/8), len(value))
	}
	var indented bytes.Buffer
	if json.Indent(&indented, value, "", "  ") != nil {
		return string(value)
	}
	return indented.String()
}
