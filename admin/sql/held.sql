-- The jobs that workers hold. No index leads to them, but their leases do.
select j.*, l.worker, l.claimed_at
from pgwork.lease l, lateral (
  select j.id, j.task, j.group_name, coalesce(j.verdict, 'running') as state
  from pgwork.job j where j.id = any (l.job_ids) and j.lease = l.id offset 0) j
