-- Reads the given ranges in index order. The first starts after a position, the rest at their start.
select s.state, s.task, e.priority, e.group_name, e.due_at, e.id
from (
  select u.state, u.task, case when u.n = 1 then @priority::bigint else -2147483649 end as priority,
         @group_name::text as group_name,
         case when u.n = 1 then @due_at::timestamptz else '-infinity' end as due_at,
         case when u.n = 1 then @id::bigint else 0 end as id,
         case when u.state = 'scheduled' and @only_due::boolean then statement_timestamp() else 'infinity' end as until,
         case when u.state not in ('ready', 'claimed') then u.state::pgwork.job_state end as stored
  from unnest(@states::text[], @tasks::text[]) with ordinality u (state, task, n)
  offset 0
) s, lateral (
  (select 0 as priority, '' as group_name, '-infinity'::timestamptz as due_at, h.id from ({{claimed}}) h
   where s.state = 'claimed' and h.id > s.id order by h.id)
  union all
  (select j.priority, j.group_name, j.due_at, j.id from pgwork.job j
   where s.state = 'ready' and j.state = 'ready' and j.lease is null and j.task = s.task
     and (j.priority, j.group_name, j.due_at, j.id) > (s.priority, s.group_name, s.due_at, s.id)
   order by j.priority, j.group_name, j.due_at, j.id limit @jobs::integer)
  union all
  (select 0, '', j.due_at, j.id from pgwork.job j
   where j.state <> 'ready' and j.state = s.stored and j.task = s.task
     and (j.due_at, j.id) > (s.due_at, s.id) and j.due_at <= s.until
   order by j.due_at, j.id limit @jobs::integer)
) e
limit @jobs::integer
