-- The jobs that workers have claimed. No index leads to them, but their leases do.
select j.*, l.worker, l.claimed_at
from pgwork.lease l, lateral (
  select j.id, j.task, j.group_name, pgwork.public_state(j.state, j.lease, j.verdict, j.due_at) as state
  from pgwork.job j where j.id = any (l.job_ids) and j.lease = l.id offset 0) j
