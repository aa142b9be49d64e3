package pgworktest

import (
	"testing"
	"time"
)

// Advance acts as if d had passed for scheduled jobs, retries, snoozes, snoozed groups, rate limits
// and the windows of UniqueFor. It moves their times back; no clock changes, and cron schedules,
// leases and timeouts are left alone.
func (q *Queue) Advance(t testing.TB, d time.Duration) {
	t.Helper()
	if d < 0 {
		t.Fatalf("pgworktest: Advance by %s: time can't go back", d)
	}
	_, err := q.Pool().Exec(t.Context(), q.sql(`
		with passed (d) as (select $1::bigint * interval '1 microsecond'),
		jobs as (update pgwork.job set run_at = coalesce(run_at, created_at) - d, due_at = due_at - d from passed
		         where finished_at is null and lease is null),
		keys as (update pgwork.job_key set unique_until = unique_until - d from passed where unique_until is not null),
		holds as (update pgwork.hold set until = until - d from passed where isfinite(until)),
		turns as (update pgwork.turn set due_at = due_at - d, from_due_at = from_due_at - d from passed),
		charges as (update pgwork.charge set charged_at = charged_at - d, expires_at = expires_at - d from passed)
		select pgwork.notify('control')`), d.Microseconds())
	check(t, "advancing time", err)
}

// MakeDue brings the run time of these jobs forward to now, or that of all jobs if none is named:
// scheduled jobs, retries and snoozes alike. They keep the attempts that they have spent.
func (q *Queue) MakeDue(t testing.TB, ids ...int64) {
	t.Helper()
	_, err := q.Pool().Exec(t.Context(), q.sql(`
		with jobs as (update pgwork.job set run_at = now(), due_at = now()
		              where run_at > now() and finished_at is null and ($1 or id = any ($2)))
		select pgwork.notify('control')`), len(ids) == 0, ids)
	check(t, "making jobs due", err)
}
