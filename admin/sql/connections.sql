-- The tightest of the limits on connections: its name, its size and how much of it is free.
with session as (select * from pg_stat_activity a where a.datid is not null and a.usesysid is not null)
select l.name, l.size, l.size - l.used as free
from (
  select 'max_connections',
         current_setting('max_connections')::integer - current_setting('superuser_reserved_connections')::integer
           - coalesce(current_setting('reserved_connections', true)::integer, 0),
         (select count(*) from session)
  union all
  select 'the role''s connection limit', r.rolconnlimit, (select count(*) from session s where s.usesysid = r.oid)
  from pg_roles r where r.rolname = session_user and r.rolconnlimit >= 0
  union all
  select 'the database''s connection limit', d.datconnlimit, (select count(*) from session s where s.datid = d.oid)
  from pg_database d where d.datname = current_database() and d.datconnlimit >= 0
) l (name, size, used)
order by 3 limit 1
