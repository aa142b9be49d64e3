with running as materialized (
  select n.scope, n.name, count(*) as jobs
  from ({{claimed}}) h, lateral (values ('task', h.task), ('group', h.group_name)) n (scope, name)
  group by 1, 2
)
select r.scope, r.name::text, coalesce(r.concurrency, 0) as concurrency, coalesce(r.rate, 0) as rate, coalesce(r.per, '0') as per,
       coalesce((select n.jobs from running n where n.scope = r.scope and n.name = r.name), 0) as running
from pgwork.limit_rule r
where (r.scope, r.name) > (@scope::text, @name::text)
order by r.scope, r.name limit @limit::integer
