-- Counts each task's jobs by state, up to a cap. A task and state may have several rows, which add up.
select t.task, s.shown as state, c.jobs, c.jobs >= @cap::integer as estimate,
       case when s.shown = 'ready' then c.oldest end as ready_since
from unnest(@tasks::text[]) t (task), lateral (
  select 'ready'::pgwork.job_state as stored, count(*) as jobs, min(j.due_at) as oldest
  from (select j.due_at from pgwork.job j where j.state = 'ready' and j.lease is null and j.task = t.task
        order by j.priority, j.group_name, j.due_at limit @cap::integer) j
  union all
  select r.stored, c.jobs, c.oldest
  from (values ('scheduled'::pgwork.job_state, '-infinity'::timestamptz, statement_timestamp()), -- due, and not yet
               ('scheduled', statement_timestamp(), 'infinity'),
               ('blocked', '-infinity', 'infinity'),
               ('succeeded', '-infinity', 'infinity'),
               ('dead', '-infinity', 'infinity'),
               ('canceled', '-infinity', 'infinity')) r (stored, after, until),
  lateral (
    select count(*) as jobs, min(j.due_at) as oldest
    from (select j.due_at from pgwork.job j
          where j.state <> 'ready' and j.state = r.stored and j.task = t.task and j.due_at > r.after and j.due_at <= r.until
          order by j.due_at limit @cap::integer) j) c
) c, pgwork.public_state(c.stored, null, null, c.oldest) s (shown)
where c.jobs > 0
union all
select c.task, c.state, count(*), false, null from ({{claimed}}) c group by c.task, c.state
