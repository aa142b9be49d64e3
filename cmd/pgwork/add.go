package main

import (
	"cmp"
	"context"
	"encoding/json"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
)

func addCommand() *cli.Command {
	return &cli.Command{
		Name:      "add",
		Usage:     "enqueue a job, or many from JSON lines",
		ArgsUsage: "[TASK [PAYLOAD]]",
		Description: `PAYLOAD is JSON, and {} by default:

    pgwork add send_email '{"To": "a@example.com"}' --delay 5m

With --file, each line is a job. Its fields are task, payload, and the options below with _ for -.
The command line gives the defaults. If any line is bad, nothing is added:

    echo '{"task": "send_email", "payload": {"To": "a@example.com"}}' | pgwork add --file -`,
		ArgValidator: atMostArgs(2),
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "file", Aliases: []string{"f"}, TakesFile: true, Usage: "read JSON lines from `FILE`, or - for standard input"},
			&cli.StringFlag{Name: "run-at", Aliases: []string{"at"}, Usage: "run no earlier than `TIME`"},
			&cli.StringFlag{Name: "delay", Usage: "run no earlier than `DURATION` from now"},
			&cli.IntFlag{Name: "priority", Config: decimal, Usage: "a lower `NUMBER` runs first"},
			&cli.IntFlag{Name: "max-attempts", Config: decimal, HideDefault: true, Usage: "`NUMBER` of attempts, in place of the task's"},
			&cli.StringFlag{Name: "lane", Usage: "run in order with the others in `LANE`"},
			&cli.StringFlag{Name: "group", Usage: "take turns as part of `GROUP`"},
			&cli.StringFlag{Name: "unique", Usage: "add nothing while a job with `KEY` is unfinished"},
			&cli.StringFlag{Name: "unique-for", Usage: "with --unique, nor within `DURATION` of the first"},
			&cli.StringFlag{Name: "debounce", Usage: "replace the waiting job with `KEY`"},
			&cli.StringFlag{Name: "throttle", Usage: "replace the waiting job with `KEY`, but keep its run time"},
			&cli.StringSliceFlag{Name: "after", Usage: "wait until job `ID` has succeeded"},
			&cli.StringSliceFlag{Name: "after-finished", Usage: "wait until job `ID` has finished in any way"},
			&cli.StringSliceFlag{Name: "meta", Usage: "attach `KEY=VALUE`"},
		},
		Action: withQueue(add),
	}
}

func add(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
	job, err := jobFromFlags(cmd)
	switch {
	case err != nil:
		return err
	case cmd.IsSet("file"):
		return addFile(ctx, cmd, q, job)
	case !cmd.Args().Present():
		return usagef(`name a task, or read JSON lines with --file FILE or --file - (see "pgwork add --help")`)
	}
	spec, err := job.spec()
	if err != nil {
		return err
	}
	receipt, err := q.Enqueue(ctx, q.Pool(), spec)
	if err != nil {
		return err
	}
	result := struct {
		ID       int64 `json:"id"`
		Existing bool  `json:"existing"`
	}(receipt)
	if receipt.Existing {
		return report(cmd, result, "The key matched job %d.", receipt.ID)
	}
	return report(cmd, result, "Added job %d.", receipt.ID)
}

// newJob is a job as flags or a JSON line give it.
type newJob struct {
	Task          string            `json:"task"`
	Payload       json.RawMessage   `json:"payload"`
	RunAt         string            `json:"run_at"`
	Delay         string            `json:"delay"`
	Priority      int               `json:"priority"`
	MaxAttempts   *int              `json:"max_attempts"`
	Lane          string            `json:"lane"`
	Group         string            `json:"group"`
	Unique        string            `json:"unique"`
	UniqueFor     string            `json:"unique_for"`
	Debounce      string            `json:"debounce"`
	Throttle      string            `json:"throttle"`
	After         []int64           `json:"after"`
	AfterFinished []int64           `json:"after_finished"`
	Meta          map[string]string `json:"meta"`
}

func jobFromFlags(cmd *cli.Command) (newJob, error) {
	job := newJob{
		Task: cmd.Args().First(), Payload: json.RawMessage(cmp.Or(cmd.Args().Get(1), "{}")),
		RunAt: cmd.String("run-at"), Delay: cmd.String("delay"), Priority: cmd.Int("priority"),
		Lane: cmd.String("lane"), Group: cmd.String("group"), Unique: cmd.String("unique"),
		UniqueFor: cmd.String("unique-for"), Debounce: cmd.String("debounce"), Throttle: cmd.String("throttle"),
	}
	if cmd.IsSet("max-attempts") {
		job.MaxAttempts = new(cmd.Int("max-attempts"))
	}
	if err := json.Unmarshal(job.Payload, new(json.RawMessage)); err != nil {
		return job, usagef(`the payload is not JSON (%v): write it as '{"name": "value"}'`, err)
	}
	var errs [3]error
	job.After, errs[0] = parseIDs(cmd.StringSlice("after"))
	job.AfterFinished, errs[1] = parseIDs(cmd.StringSlice("after-finished"))
	job.Meta, errs[2] = parsePairs(cmd.StringSlice("meta"))
	return job, cmp.Or(errs[:]...)
}

func (j newJob) spec() (pgwork.Spec, error) {
	spec := pgwork.Task[json.RawMessage]{Name: j.Task}.With(j.Payload)
	at, atErr := parseTime(j.RunAt)
	delay, delayErr := parseDuration(j.Delay)
	window, windowErr := parseDuration(j.UniqueFor)
	if err := cmp.Or(j.check(), atErr, delayErr, windowErr); err != nil {
		return spec, err
	}
	apply := func(given bool, option func() pgwork.Spec) {
		if given {
			spec = option()
		}
	}
	apply(at != time.Time{}, func() pgwork.Spec { return spec.At(at) })
	apply(delay != 0, func() pgwork.Spec { return spec.Delay(delay) })
	apply(j.Priority != 0, func() pgwork.Spec { return spec.Priority(j.Priority) })
	apply(j.MaxAttempts != nil, func() pgwork.Spec { return spec.MaxAttempts(*j.MaxAttempts) })
	apply(j.Lane != "", func() pgwork.Spec { return spec.Lane(j.Lane) })
	apply(j.Group != "", func() pgwork.Spec { return spec.Group(j.Group) })
	apply(j.Unique != "", func() pgwork.Spec { return spec.Unique(j.Unique) })
	apply(j.UniqueFor != "", func() pgwork.Spec { return spec.UniqueFor(j.Unique, window) })
	apply(j.Debounce != "", func() pgwork.Spec { return spec.Debounce(j.Debounce) })
	apply(j.Throttle != "", func() pgwork.Spec { return spec.Throttle(j.Throttle) })
	apply(len(j.After) > 0, func() pgwork.Spec { return spec.After(j.After...) })
	apply(len(j.AfterFinished) > 0, func() pgwork.Spec { return spec.AfterFinished(j.AfterFinished...) })
	for key, value := range j.Meta {
		spec = spec.Meta(key, value)
	}
	return spec, nil
}

// check refuses options of which a Spec would silently keep only the last.
func (j newJob) check() error {
	switch {
	case j.Task == "":
		return usagef("the job has no task")
	case j.RunAt != "" && j.Delay != "":
		return usagef("give a run time or a delay, not both")
	case j.Unique != "" && j.Debounce+j.Throttle != "" || j.Debounce != "" && j.Throttle != "":
		return usagef("give only one of unique, debounce and throttle")
	case j.UniqueFor != "" && j.Unique == "":
		return usagef("a duration to be unique for needs a unique key")
	}
	return nil
}
