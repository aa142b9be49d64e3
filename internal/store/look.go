package store

import (
	"context"
	"slices"
	"time"

	"github.com/jackc/pgx/v5/pgtype"

	"github.com/pgwork/pgwork/internal/engine"
	"github.com/pgwork/pgwork/internal/planner"
)

// Look implements [engine.Store].
func (w *Worker) Look(ctx context.Context, s planner.Survey, floor time.Time) (o engine.Outlook, err error) {
	var (
		levelTasks, streamTasks, groups            []string
		levelPriorities, streamPriorities, fromIDs []int64
		headAts, firstTurnAts, jobDues             []pgtype.Timestamptz
		headIDs, firstTurnIDs                      []pgtype.Int8
		turnAts, fromAts                           []time.Time
		newest                                     []bool
		markerDue, scheduleDue                     pgtype.Timestamptz
		limitsChanged, guessed                     bool
		guess                                      planner.Stream
		yields                                     []engine.Yield
	)
	names, fields := columnsOf([]arg{
		{"level_tasks", &levelTasks}, {"level_priorities", &levelPriorities}, {"head_ats", &headAts}, {"head_ids", &headIDs},
		{"first_turn_ats", &firstTurnAts}, {"first_turn_ids", &firstTurnIDs},
		{"stream_tasks", &streamTasks}, {"stream_priorities", &streamPriorities}, {"stream_groups", &groups},
		{"turn_ats", &turnAts}, {"from_ats", &fromAts}, {"from_ids", &fromIDs}, {"are_newest", &newest}, {"horizon", &o.Horizon},
		{"job_dues", &jobDues}, {"marker_due", &markerDue}, {"schedule_due", &scheduleDue}, {"limits_changed", &limitsChanged},
		{"guessed", &guessed}, {"now", &o.Now}, {"cost_ns", (*int64)(&o.Cost)},
	})
	cursors, end := slices.Concat(s.Cursors...), 0
	if s.Guess != nil {
		guess = s.Guess.Picks[0].Stream
	}
	tx := w.begin()
	tx.call(names, "look_for_work", []arg{
		{"tasks", s.Tasks},
		{"cursor_ends", column(s.Cursors, func(own []planner.Cursor) int { end += len(own); return end })},
		{"cursor_priorities", column(cursors, func(c planner.Cursor) int64 { return c.Priority })},
		{"job_cursor_ats", column(cursors, func(c planner.Cursor) time.Time { return c.Job.DueAt })},
		{"job_cursor_ids", column(cursors, func(c planner.Cursor) int64 { return c.Job.ID })},
		{"turn_cursor_ats", column(cursors, func(c planner.Cursor) time.Time { return c.Turn.DueAt })},
		{"turn_cursor_ids", column(cursors, func(c planner.Cursor) int64 { return c.Turn.ID })},
		{"max_levels", s.MaxLevels}, {"max_turns", s.MaxTurns}, {"newest_too", s.NewestToo},
		{"own_schedules", w.scheduleNames}, {"floor", floor}, {"guessed_task", nullIfZero(guess.Task)}, {"guessed_priority", guess.Priority},
	}).QueryRow(into(fields...))
	if s.Guess != nil {
		yields = tx.claimIfGuessed(*s.Guess)
	}
	if err := tx.commit(ctx); err != nil {
		return o, err
	} else if guessed {
		o.Guessed = yields
	}

	for i, task := range levelTasks {
		o.Levels = append(o.Levels, planner.Level{
			Task: task, Priority: levelPriorities[i],
			Head:      planner.Position{DueAt: headAts[i].Time, ID: headIDs[i].Int64},
			FirstTurn: planner.Position{DueAt: firstTurnAts[i].Time, ID: firstTurnIDs[i].Int64},
		})
	}
	for i, task := range streamTasks {
		o.Streams = append(o.Streams, planner.GroupStream{
			Stream: planner.Stream{Task: task, Priority: streamPriorities[i], Group: groups[i]},
			TurnAt: turnAts[i], From: planner.Position{DueAt: fromAts[i], ID: fromIDs[i]}, Newest: newest[i],
		})
	}
	o.JobDues = column(jobDues, func(t pgtype.Timestamptz) time.Time { return t.Time })
	if o.Due = (engine.Due{Marker: markerDue.Time, Schedule: scheduleDue.Time}); limitsChanged {
		o.Due.LimitChange = o.Now
	}
	return o, nil
}
