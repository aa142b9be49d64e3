package main

import (
	"context"
	"fmt"
	"iter"
	"strconv"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

func jobsCommand() *cli.Command {
	return &cli.Command{
		Name:        "jobs",
		Usage:       "list jobs",
		ArgsUsage:   "[ID...]",
		Description: "A job must meet every option. Repeat --task, --state, --lane, --group or --key to allow several values.",
		Flags: filterFlags(
			&cli.IntFlag{Name: "limit", Aliases: []string{"n"}, Value: 100, Config: decimal, Usage: "list at most `NUMBER` jobs"},
			&cli.BoolFlag{Name: "all", Aliases: []string{"a"}, Usage: "list every job, in id order"},
			&cli.BoolFlag{Name: "count", Usage: "print only how many there are"},
		),
		Action: withQueue(listJobs),
	}
}

var jobListing = listing[*pgwork.JobInfo]{
	none:   "No jobs.",
	header: []string{"ID", "TASK", "STATE", "ATTEMPT", "RUN AT", "LANE", "LAST ERROR"},
	row: func(j *pgwork.JobInfo) []string {
		return []string{
			strconv.FormatInt(j.ID, 10), shorten(j.Task, 60), string(j.State), attempts(j),
			timestamp(j.RunAt), shorten(j.Lane, 30), errorSummary(j.LastError),
		}
	},
}

// errorSummary is the start of an error's first line.
func errorSummary(text string) string {
	line, _, _ := strings.Cut(text, "\n")
	return shorten(line, 60)
}

func attempts(j *pgwork.JobInfo) string { return fmt.Sprintf("%d/%d", j.Attempt, j.MaxAttempts) }

func listJobs(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
	f, err := readFilter(cmd)
	switch client := admin.New(q); {
	case err != nil:
		return err
	case cmd.Int("limit") < 1 || cmd.IsSet("limit") && cmd.Bool("all"):
		return usagef("give a --limit of 1 or more, or else --all")
	case cmd.Bool("count"):
		count, err := showProgress(ctx, cmd, "counting", (*admin.Client).Count, client, f)
		if err != nil {
			return err
		}
		return report(cmd, map[string]int64{"count": count}, "%d", count)
	case cmd.Bool("all") && cmd.Bool("json"):
		return printList(cmd, jobListing, client.Jobs(ctx, f))
	case cmd.Bool("all"):
		return printList(cmd, jobListing, client.Summaries(ctx, f))
	default:
		first := firstJobs{cmd: cmd, client: client, filter: f}
		if err = printList(cmd, jobListing, first.all(ctx)); first.more {
			note(cmd, "There may be more: use --limit or --all.")
		}
		return err
	}
}

// firstJobs reads pages up to --limit.
type firstJobs struct {
	cmd    *cli.Command
	client *admin.Client
	filter admin.Filter
	// more says that the limit ended the list.
	more bool
}

func (l *firstJobs) all(ctx context.Context) iter.Seq2[*pgwork.JobInfo, error] {
	return func(yield func(*pgwork.JobInfo, error) bool) {
		for opts := (admin.PageOptions{Limit: l.cmd.Int("limit")}); opts.Limit > 0; {
			page, err := l.client.JobPage(ctx, l.filter, opts)
			if page.Partial && opts.After == "" && isTerminal(l.cmd.Root().ErrWriter) {
				note(l.cmd, "Still searching: only ids, --state and --task have an index.")
			}
			jobs := each(page.Items, err)
			if l.cmd.Bool("json") && len(page.Items) > 0 {
				jobs = l.withPayloads(ctx, page.Items)
			}
			for job, err := range jobs {
				if !yield(job, err) {
					return
				}
			}
			if l.more = page.Next != ""; !l.more {
				return
			}
			opts = admin.PageOptions{After: page.Next, Limit: opts.Limit - len(page.Items)}
		}
	}
}

func (l *firstJobs) withPayloads(ctx context.Context, summaries []*pgwork.JobInfo) iter.Seq2[*pgwork.JobInfo, error] {
	f := l.filter
	f.IDs = nil
	for _, job := range summaries {
		f.IDs = append(f.IDs, job.ID)
	}
	return l.client.Jobs(ctx, f)
}
