package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

func retryCommand() *cli.Command {
	return change{
		doing: "retrying", done: "Retried", apply: (*admin.Client).Retry,
		rule: "only a dead, canceled or backing-off job can be retried, and not if another job has taken its key",
	}.command("retry", "run dead, canceled or backing-off jobs now, with fresh attempts")
}

func cancelCommand() *cli.Command {
	return change{
		doing: "canceling", done: "Canceled", apply: (*admin.Client).Cancel,
		rule: "only an unfinished job can be canceled",
	}.command("cancel", "cancel unfinished jobs, running ones too")
}

func deleteCommand() *cli.Command {
	return change{
		doing: "deleting", done: "Deleted", apply: (*admin.Client).Delete, asks: true,
	}.command("delete", "remove jobs for good", &cli.BoolFlag{Name: "yes", Aliases: []string{"y"}, Usage: "don't ask first"})
}

// bulkCall is a method of the client that goes through a filter's jobs.
type bulkCall func(*admin.Client, context.Context, admin.Filter) (int64, error)

func showProgress(ctx context.Context, cmd *cli.Command, doing string, call bulkCall, client *admin.Client, f admin.Filter) (int64, error) {
	bar := newProgress(cmd, doing, -1)
	defer func() { _ = bar.Finish() }()
	return call(client.WithProgress(func(jobs int64) { _ = bar.Set64(jobs) }), ctx, f)
}

// change is a command that changes the jobs of a filter.
type change struct {
	doing, done string
	apply       bulkCall
	// rule says why a job that matches may be passed over.
	rule string
	asks bool
}

func (c change) command(name, usage string, flags ...cli.Flag) *cli.Command {
	return &cli.Command{
		Name: name, Usage: usage, ArgsUsage: "[ID...]", Flags: filterFlags(flags...), Action: withQueue(c.run),
		Description: `Name jobs by id, or by the options of "pgwork jobs", which lists them without changing anything.`,
	}
}

func (c change) run(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
	f, err := readFilter(cmd)
	if err != nil {
		return err
	} else if f.IsZero() {
		return usagef("say which jobs to %s: by id, or with options such as --task and --state", cmd.Name)
	}
	client := admin.New(q)
	if err := requireJobs(ctx, client, f.IDs); err != nil {
		return err
	}
	if c.asks && len(f.IDs) != 1 && !cmd.Bool("yes") {
		if err := confirmDelete(ctx, cmd, client, f); err != nil {
			return err
		}
	}
	changed, err := showProgress(ctx, cmd, c.doing, c.apply, client, f)
	if err != nil && changed == 0 {
		return err
	}
	if left := int64(len(f.IDs)) - changed; err == nil && left > 0 {
		rule := cmp.Or(c.rule, "each must match the options")
		err = fmt.Errorf("%w: %s stayed unchanged: %s", pgwork.ErrConflict, plural(left, "job"), rule)
	}
	return errors.Join(report(cmd, map[string]int64{"changed": changed}, "%s %s.", c.done, plural(changed, "job")), err)
}

// requireJobs catches a mistyped id before anything is changed. The ids are sorted.
func requireJobs(ctx context.Context, client *admin.Client, ids []int64) error {
	if ids == nil {
		return nil
	}
	for job, err := range client.Summaries(ctx, admin.Filter{IDs: ids}) {
		if err != nil {
			return err
		} else if job.ID != ids[0] {
			break
		}
		ids = ids[1:]
	}
	if len(ids) > 0 {
		return fmt.Errorf("%w; nothing was changed", explainMissing(fmt.Errorf("%w: job %d", pgwork.ErrNotFound, ids[0])))
	}
	return nil
}

func explainMissing(err error) error {
	if errors.Is(err, pgwork.ErrNotFound) {
		return fmt.Errorf("%w (a job that succeeded is gone, unless it has a result or its task has a Keep)", err)
	}
	return err
}

func confirmDelete(ctx context.Context, cmd *cli.Command, client *admin.Client, f admin.Filter) error {
	if !isTerminal(cmd.Root().Reader) {
		return usagef("there is no terminal to ask before deleting: add --yes")
	}
	count, err := showProgress(ctx, cmd, "counting", (*admin.Client).Count, client, f)
	if err != nil {
		return err
	} else if count == 0 {
		return errors.New("no job matches")
	}
	return confirm(ctx, cmd, fmt.Sprintf("Delete %s for good?", plural(count, "job")))
}
