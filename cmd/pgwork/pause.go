package main

import (
	"context"
	"slices"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
)

func pauseCommand() *cli.Command {
	return &cli.Command{
		Name: "pause", Usage: "start no more jobs of a task, and let running ones finish", ArgsUsage: "TASK...",
		Action: withQueue(setPaused),
	}
}

func resumeCommand() *cli.Command {
	return &cli.Command{Name: "resume", Usage: "end a pause", ArgsUsage: "TASK...", Action: withQueue(setPaused)}
}

func setPaused(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
	if !cmd.Args().Present() {
		return usagef(`name a task, as "pgwork stats" lists them`)
	}
	client, paused := admin.New(q), cmd.Name == "pause"
	set, done := client.Resume, "Resumed"
	if paused {
		set, done = client.Pause, "Paused"
	}
	known, err := client.Stats(ctx)
	if err != nil {
		return err
	}
	for _, task := range cmd.Args().Slice() {
		if err := set(ctx, task); err != nil {
			return err
		}
		if err := report(cmd, map[string]any{"task": task, "paused": paused}, "%s %s.", done, task); err != nil {
			return err
		}
		if !slices.ContainsFunc(known, func(s admin.TaskStats) bool { return s.Task == task }) {
			note(cmd, "Task %q has no jobs and no live worker: check the name.", task)
		}
	}
	return nil
}
