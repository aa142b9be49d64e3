-- Every pair of stored state and task that has a job, at one index probe each.
with recursive ready (task) as (
  (select j.task from pgwork.job j where j.state = 'ready' order by j.task limit 1)
  union all
  select n.task from ready r, lateral (
    select j.task from pgwork.job j where j.state = 'ready' and j.task > r.task order by j.task limit 1) n
), other (state, task) as (
  (select j.state, j.task from pgwork.job j where j.state <> 'ready' order by j.state, j.task limit 1)
  union all
  select n.state, n.task from other o, lateral (
    -- Not a row comparison: that would read on to the end of the current pair.
    (select j.state, j.task from pgwork.job j
     where j.state <> 'ready' and j.state = o.state and j.task > o.task order by j.task limit 1)
    union all
    (select j.state, j.task from pgwork.job j
     where j.state <> 'ready' and j.state > o.state order by j.state, j.task limit 1)
    limit 1) n
)
select r.task from ready r union all select o.task from other o
