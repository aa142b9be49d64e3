package main

import (
	"context"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

// listCommand makes a command that takes no arguments and prints a list.
func listCommand[T any](name, usage string, l listing[T], items func(context.Context, *admin.Client) iter.Seq2[T, error]) *cli.Command {
	return &cli.Command{
		Name: name, Usage: usage, ArgValidator: atMostArgs(0),
		Action: withQueue(func(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
			return printList(cmd, l, items(ctx, admin.New(q)))
		}),
	}
}

func everyPage[T any](ctx context.Context, read func(context.Context, admin.PageOptions) (admin.Page[T], error)) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		for opts := (admin.PageOptions{Limit: 1000}); ; {
			page, err := read(ctx, opts)
			for item, err := range each(page.Items, err) {
				if !yield(item, err) {
					return
				}
			}
			if opts.After = page.Next; opts.After == "" {
				return
			}
		}
	}
}

func statsCommand() *cli.Command {
	header := []string{"TASK"}
	for _, state := range admin.States() {
		header = append(header, strings.ToUpper(string(state)))
	}
	return listCommand("stats", "show how each task stands (~ marks an estimate)", listing[admin.TaskStats]{
		none:   "No jobs and no live workers.",
		header: append(header, "OLDEST READY", "DONE 1H", "FAILED 1H", "WORKERS"),
		row: func(s admin.TaskStats) []string {
			row := []string{s.Task}
			if s.Paused {
				row[0] += " (paused)"
			}
			for _, state := range admin.States() {
				row = append(row, s.Counts[state].String())
			}
			oldest := ""
			if s.Counts[pgwork.StateReady].N > 0 {
				oldest = s.OldestReady.Round(time.Second).String()
			}
			return append(row, oldest, fmt.Sprint(s.Succeeded), fmt.Sprint(s.Failed), strconv.Itoa(s.Workers))
		},
	}, func(ctx context.Context, c *admin.Client) iter.Seq2[admin.TaskStats, error] {
		return each(c.Stats(ctx))
	})
}

func workersCommand() *cli.Command {
	return listCommand("workers", "list live workers and what they run", listing[admin.Worker]{
		none:   "No live workers.",
		header: []string{"ID", "HOST", "PID", "STARTED", "RUNNING", "LONGEST HELD", "TASKS"},
		row: func(w admin.Worker) []string {
			longest := ""
			if len(w.Jobs) > 0 {
				longest = fmt.Sprintf("job %d, since %s", w.Jobs[0].ID, timestamp(w.Jobs[0].ClaimedAt))
			}
			return []string{
				w.ID, w.Host, strconv.Itoa(w.PID), timestamp(w.StartedAt), fmt.Sprintf("%d/%d", w.Running, w.Concurrency),
				longest, shorten(strings.Join(slices.Sorted(slices.Values(w.Tasks)), ", "), 60),
			}
		},
	}, func(ctx context.Context, c *admin.Client) iter.Seq2[admin.Worker, error] { return each(c.Workers(ctx)) })
}

func lanesCommand() *cli.Command {
	return listCommand("lanes", "list lanes in which jobs wait, and the job that each waits for", listing[admin.Lane]{
		none:   "No jobs wait in a lane.",
		header: []string{"LANE", "WAITING", "FIRST JOB", "TASK", "STATE", "RUN AT", "LAST ERROR"},
		row: func(l admin.Lane) []string {
			if l.Head == nil {
				return []string{l.Name, l.Waiting.String(), "", "", "deleted", "", ""}
			}
			return []string{
				l.Name, l.Waiting.String(), fmt.Sprint(l.Head.ID), l.Head.Task, string(l.Head.State), timestamp(l.Head.RunAt), errorSummary(l.Head.LastError),
			}
		},
	}, func(ctx context.Context, c *admin.Client) iter.Seq2[admin.Lane, error] {
		return everyPage(ctx, c.BlockedLanes)
	})
}

func schedulesCommand() *cli.Command {
	return listCommand("schedules", "list schedules and their next ticks", listing[admin.Schedule]{
		none:   "No schedules.",
		header: []string{"NAME", "CRON", "ZONE", "TASK", "NEXT TICK", "FIRED BY"},
		row: func(s admin.Schedule) []string {
			firedBy := "any worker"
			if !s.Active {
				firedBy = "no live worker"
			} else if s.Declared {
				firedBy = "workers that declare it"
			}
			if s.Failures > 0 {
				firedBy += fmt.Sprintf("; failed %s, next try %s: %s", plural(s.Failures, "time"), timestamp(*s.RetryAt), errorSummary(s.LastError))
			}
			return []string{s.Name, s.Cron, s.Zone, s.Task, timestamp(s.NextAt), firedBy}
		},
	}, func(ctx context.Context, c *admin.Client) iter.Seq2[admin.Schedule, error] {
		return everyPage(ctx, c.Schedules)
	})
}
