-- When each task's oldest ready job became ready, from the first job of each priority and group, up to a depth.
-- From half that depth on it passes over groups, so that they can't hide a starved priority.
with recursive head (task, priority, group_name, due_at, depth) as (
  select t.task, j.priority, j.group_name, j.due_at, 1 from unnest(@tasks::text[]) t (task), lateral (
    select j.priority, j.group_name, j.due_at from pgwork.job j
    where j.state = 'ready' and j.lease is null and j.task = t.task
    order by j.priority, j.group_name, j.due_at limit 1) j
  union all
  select h.task, j.priority, j.group_name, j.due_at, h.depth + 1 from head h, lateral (
    (select j.priority, j.group_name, j.due_at from pgwork.job j
     where j.state = 'ready' and j.lease is null and j.task = h.task and j.priority = h.priority and j.group_name > h.group_name
       and h.depth < @depth::integer / 2
     order by j.group_name, j.due_at limit 1)
    union all
    (select j.priority, j.group_name, j.due_at from pgwork.job j
     where j.state = 'ready' and j.lease is null and j.task = h.task and j.priority > h.priority
     order by j.priority, j.group_name, j.due_at limit 1)
    limit 1) j
  where h.depth < @depth::integer
)
select h.task, 'ready' as state, 0 as jobs, false as estimate, min(h.due_at) as ready_since from head h group by h.task
