-- Steps from lane to lane, until it has found enough with jobs behind the first or has gone deep enough.
with recursive lane (name, head, waiting, depth, found) as (
  select @after::text collate "C", 0::bigint, 0::bigint, 0, 0
  union all
  select first.lane, first.id, behind.jobs, l.depth + 1, l.found + (behind.jobs > 0)::integer
  from lane l,
  lateral (select j.lane, j.id from pgwork.job j where j.lane > l.name and j.lane_place is not null
           order by j.lane, j.lane_place limit 1) first,
  lateral (select count(*) as jobs from (
             select from pgwork.job j where j.lane = first.lane and j.lane_place is not null
             order by j.lane_place offset 1 limit @cap::integer) j) behind
  where l.depth < @depth::integer and l.found < @limit::integer
)
select l.name, l.head, l.waiting, l.depth = @depth::integer or l.found = @limit::integer as last
from lane l
where l.waiting > 0 or l.depth = @depth::integer
order by l.depth
