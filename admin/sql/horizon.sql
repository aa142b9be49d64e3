-- What keeps vacuum from removing this database's dead rows, and how to end it. In another database
-- only a transaction that has written counts: every snapshot that is taken here reaches back to it. Other
-- roles' start times are hidden without pg_read_all_stats, so age counts in transactions too.
select format('session %s (role %s) has %s %s', a.pid, a.usename,
              case when a.datname <> current_database() then format('had writes open in database %I', a.datname) else 'held a snapshot' end,
              coalesce('for ' || date_trunc('second', now() - a.xact_start), 'for ' || x.age || ' transactions')) as cause,
       format('end its transaction, or: select pg_terminate_backend(%s);', a.pid) as cure
from pg_stat_activity a,
     lateral (select greatest(age(a.backend_xid),
                              case when a.datname = current_database() or a.datname is null then age(a.backend_xmin) end)) x (age)
where a.usename is not null and a.pid <> pg_backend_pid()
  and a.pid not in (select v.pid from pg_stat_progress_vacuum v) and x.age is not null
  and coalesce(a.xact_start < now() - @seconds::float8 * interval '1 second', x.age > @transactions::integer)
union all
select format('prepared transaction %L has been open for %s', p.gid, date_trunc('second', now() - p.prepared)),
       format('in database %I, commit it, or: rollback prepared %L;', p.database, p.gid)
from pg_prepared_xacts p
where p.prepared < now() - @seconds::float8 * interval '1 second'
union all
-- A slot without an xmin holds back only the WAL and the catalog.
select format('replication slot %s %s', s.slot_name,
              case when s.active then 'is ' || age(s.xmin) || ' transactions behind' else 'is not in use' end),
       format('let its consumer catch up, or: select pg_drop_replication_slot(%L);', s.slot_name)
from pg_replication_slots s
where age(s.xmin) > @transactions::integer or not s.active and s.xmin is not null
