select s.name::text, s.cron, s.zone, s.task::text, s.backfill, s.next_at, s.declared,
       exists (select from pgwork.worker w where w.expires_at > now() and (not s.declared or s.name = any (w.schedules))) as active
from pgwork.schedule s
where s.name > @after::text
order by s.name limit @limit::integer
