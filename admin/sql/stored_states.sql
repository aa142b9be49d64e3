-- Where jobs that show in these public states are stored: a job_state, or "claimed".
-- "only_due" says that none of them is stored there for later.
select s.name, bool_and(s.due_at < 'infinity') as only_due
from (
  select e.state::text as name, pgwork.public_state(e.state, null, null, d.due_at) as shown, d.due_at
  from unnest(enum_range(null::pgwork.job_state)) e (state), unnest('{-infinity,infinity}'::timestamptz[]) d (due_at)
  union all
  select 'claimed', pgwork.public_state('ready', 1, v.verdict, null), 'infinity'
  from unnest('{null,succeeded,canceled}'::text[]) v (verdict)
) s
where @states::text[] is null or s.shown = any (@states::text[])
group by s.name order by s.name collate "C"
