select w.id, w.host, w.pid, w.tasks, w.schedules, w.concurrency, w.started_at, w.seen_at,
       coalesce(r.running, 0) as running, coalesce(r.jobs, '[]') as jobs
from pgwork.worker w
left join (
  select h.worker, count(*) as running,
         json_agg(json_build_object('id', h.id, 'task', h.task, 'claimed_at', h.claimed_at) order by h.n)
           filter (where h.n <= @jobs::integer) as jobs
  from (select h.*, row_number() over (partition by h.worker order by h.claimed_at, h.id) as n from ({{claimed}}) h) h
  group by h.worker
) r on r.worker = w.id
where w.expires_at > now()
order by w.host, w.pid, w.started_at
