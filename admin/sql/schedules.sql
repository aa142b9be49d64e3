select s.name::text, s.cron, s.zone, s.task::text, s.backfill, coalesce(s.owed_at, s.next_at) as next_at, s.declared,
       s.failures, coalesce(s.error, '') as last_error, case when s.failures > 0 then s.next_at end as retry_at,
       exists (select from pgwork.worker w where w.expires_at > now() and (not s.declared or s.name = any (w.schedules))) as active
from pgwork.schedule s
where s.name > @after::text
order by s.name limit @limit::integer
