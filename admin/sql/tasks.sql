-- Each task that has jobs, a live worker, a pause, or activity in the last hour.
select f.task, bool_or(f.paused) as paused, sum(f.workers)::integer as workers,
       sum(f.succeeded)::bigint as succeeded, sum(f.failed)::bigint as failed,
       sum(f.lately)::float8 / extract(epoch from now() - date_trunc('minute', now(), 'UTC') + interval '1 minute')::float8 as per_second
from (
  select unnest(@tasks::text[]) collate "C", false, 0, 0::bigint, 0::bigint, 0::bigint
  union all
  select h.name, true, 0, 0, 0, 0 from pgwork.hold h where h.scope = 'task'
  union all
  select unnest(w.tasks), false, 1, 0, 0, 0 from pgwork.worker w where w.expires_at > now()
  union all
  select a.task, false, 0, a.succeeded, a.failed, case when a.minute > now() - interval '2 minutes' then a.succeeded else 0 end
  from pgwork.activity a where a.minute > now() - interval '1 hour'
) f (task, paused, workers, succeeded, failed, lately)
group by f.task
order by f.task
