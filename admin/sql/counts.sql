-- Counts each task's jobs by state, up to a cap. A task and state may have several rows, which add up.
-- A scheduled job that has fallen due is ready, as in the jobs view.
select t.task, c.state, c.jobs, c.jobs >= @cap::integer, case when c.state = 'ready' then c.oldest end
from unnest(@tasks::text[]) t (task), lateral (
  select 'ready' as state, count(*) as jobs, min(j.due_at) as oldest
  from (select j.due_at from pgwork.job j where j.state = 'ready' and j.lease is null and j.task = t.task
        order by j.priority, j.group_name, j.due_at limit @cap::integer) j
  union all
  select s.shown, c.jobs, c.oldest
  from (values ('ready', 'scheduled'::pgwork.job_state, '-infinity'::timestamptz, now()),
               ('scheduled', 'scheduled', now(), 'infinity'),
               ('blocked', 'blocked', '-infinity', 'infinity'),
               ('succeeded', 'succeeded', '-infinity', 'infinity'),
               ('dead', 'dead', '-infinity', 'infinity'),
               ('canceled', 'canceled', '-infinity', 'infinity')) s (shown, stored, after, until),
  lateral (
    select count(*) as jobs, min(j.due_at) as oldest
    from (select j.due_at from pgwork.job j
          where j.state <> 'ready' and j.state = s.stored and j.task = t.task and j.due_at > s.after and j.due_at <= s.until
          order by j.due_at limit @cap::integer) j) c
) c
where c.jobs > 0
union all
select h.task, h.state, count(*), false, null from ({{held}}) h group by h.task, h.state
