-- Estimates counts from some of the table's pages, since the planner's statistics can't be trusted.
-- The same pages are read each time, so they stay cached and the figures don't jump about.
select j.task, case when j.state = 'scheduled' and j.due_at <= now() then 'ready' else j.state::text end,
       (count(*) * 100 / @percent::float8)::bigint, true, min(j.due_at) filter (where j.state = 'ready')
from pgwork.job j tablesample system (@percent::float8) repeatable (0)
where j.lease is null
group by 1, 2
