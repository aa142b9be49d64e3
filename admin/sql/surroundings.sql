-- What stands around one job, and may keep it from running.
select array(select e.parent from pgwork.edge e where e.child = j.id limit @limit::integer) as parents,
       array(select e.child from pgwork.edge e where e.parent = j.id order by e.child limit @limit::integer) as children,
       coalesce((select l.worker from pgwork.lease l where l.id = j.lease), '') as worker,
       coalesce((select f.id from pgwork.job f where f.lane = j.lane and f.lane_place is not null
                 order by f.lane_place limit 1), 0) as lane_head,
       exists (select from pgwork.hold h where h.scope = 'task' and h.name = j.task) as paused,
       (select max(h.until) from pgwork.hold h
        where h.scope = 'group' and h.name = j.group_name and h.until > now()) as snoozed_until,
       exists (select from pgwork.worker w where w.expires_at > now() and j.task = any (w.tasks)) as handled,
       exists (select from pgwork.rule_for('task', j.task))
         or exists (select from pgwork.rule_for('group', j.group_name)) as limited
from pgwork.job j where j.id = @id::bigint
