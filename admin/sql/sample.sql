-- Estimates counts from some of the table's pages, since the planner's statistics can't be trusted.
-- The same pages are read each time, so they stay cached and the figures don't jump about.
select j.task, pgwork.public_state(j.state, j.lease, j.verdict, j.due_at) as state,
       (count(*) * 100 / @percent::float8)::bigint as jobs, true as estimate,
       min(j.due_at) filter (where j.state = 'ready') as ready_since
from pgwork.job j tablesample system (@percent::float8) repeatable (0)
where j.lease is null
group by 1, 2
