package cron

import "time"

// MaxBackfill is the most ticks that one catch-up makes.
const MaxBackfill = 1000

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

// Due returns the ticks to fire at now, oldest first, and the first tick after now.
// The argument first is the earliest tick not yet fired. The ticks are those from first to
// now that lie within backfill of now: the newest [MaxBackfill] at most, and the latest one
// at least, however old. If first is still to come, there are none and it is next.
func (s *Schedule) Due(first, now time.Time, backfill time.Duration) (ticks []time.Time, next time.Time) {
	if first.After(now) {
		return nil, first
	}
	oldest := later(first, now.Add(-max(backfill, 0)))
	ticks = s.newest(MaxBackfill, oldest.Add(-time.Nanosecond), now)
	if len(ticks) == 0 {
		ticks = s.newest(1, first, now)
	}
	if len(ticks) == 0 {
		ticks = []time.Time{first.UTC()}
	}
	return ticks, s.Next(now)
}

// newest returns the last n ticks in (after, until], oldest first. It halves the interval,
// so its cost follows n and not the number of ticks that it passes over.
func (s *Schedule) newest(n int, after, until time.Time) []time.Time {
	if n == 0 {
		return nil
	}
	tick := s.Next(after)
	if tick.After(until) {
		return nil
	}
	if s.Next(tick).After(until) {
		return []time.Time{tick}
	}
	middle := tick.Add(until.Sub(tick) / 2)
	newer := s.newest(n, middle, until)
	return append(s.newest(n-len(newer), after, middle), newer...)
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
