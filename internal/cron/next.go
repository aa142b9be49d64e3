package cron

import "time"

// Next returns the first tick later than after, in UTC.
//
// A schedule that matches all 24 hours follows elapsed time: it fires in both passes of a
// repeated hour and makes nothing up for a skipped one. Any other schedule, "0 */2 * * *"
// included, names fixed times. Those that a clock change skips fire as one tick when the
// gap ends, and those that it repeats fire on the first pass.
//
// The ticks of @every are the multiples of its period since the Unix epoch, in any zone.
func (s *Schedule) Next(after time.Time) time.Time {
	after = after.UTC()
	switch {
	case s.every > 0:
		ms, period := after.UnixMilli(), s.every.Milliseconds()
		sinceTick := (ms%period + period) % period
		return time.UnixMilli(ms - sinceTick + period).UTC()
	case s.everyHour:
		return s.nextElapsed(after)
	default:
		return s.nextFixed(after)
	}
}

// nextElapsed returns the first instant at which the clock shows a matching time.
func (s *Schedule) nextElapsed(after time.Time) time.Time {
	for span := spanAt(after, s.zone); ; span = spanAt(span.end, s.zone) {
		tick := s.wall.Next(after.Add(span.offset)).Add(-span.offset)
		if span.reaches(tick) {
			return tick
		}
		after = span.end.Add(-time.Nanosecond)
	}
}

// nextFixed returns the instant at which the clock reaches or passes a matching time that
// it has never reached before.
func (s *Schedule) nextFixed(after time.Time) time.Time {
	span := spanAt(after, s.zone)
	reached := after.Add(span.offset)
	if !span.start.IsZero() {
		beforeChange := span.start.Add(-time.Nanosecond)
		reached = later(reached, beforeChange.Add(spanAt(beforeChange, s.zone).offset))
	}
	target := s.wall.Next(reached)
	for !span.reaches(target.Add(-span.offset)) {
		after = span.end
		span = spanAt(after, s.zone)
	}
	return later(after, target.Add(-span.offset))
}

// Due returns up to a page of the ticks to fire at now, oldest first, and the tick that follows them.
// The argument first is the earliest tick not yet fired. The ticks to fire are those from first to
// now that lie within backfill of now, and the latest one at least, however old. If first is still
// to come, there are none and it is next.
func (s *Schedule) Due(first, now time.Time, backfill time.Duration, page int) (ticks []time.Time, next time.Time) {
	if first.After(now) {
		return nil, first
	}
	next = s.Next(later(first, now.Add(-max(backfill, 0))).Add(-time.Nanosecond))
	if next.After(now) {
		return []time.Time{s.latest(first.UTC(), now)}, next
	}
	for ; len(ticks) < page && !next.After(now); next = s.Next(next) {
		ticks = append(ticks, next)
	}
	return ticks, next
}

// latest returns the last tick up to until, given an earlier one. It halves the interval, so its
// cost doesn't follow the number of ticks that it passes over.
func (s *Schedule) latest(tick, until time.Time) time.Time {
	for !s.Next(tick).After(until) {
		middle := tick.Add(until.Sub(tick) / 2)
		if next := s.Next(middle); next.After(until) {
			until = middle
		} else {
			tick = next
		}
	}
	return tick
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
