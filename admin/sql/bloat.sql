-- Tables with more dead rows than live ones, which vacuum is not seeing to. A busy queue makes that many
-- between two vacuums, so a table that has just had one is left out.
select format('%I.%I has %s dead rows and %s live ones in %s', t.schemaname, t.relname, t.n_dead_tup, t.n_live_tup,
              pg_size_pretty(pg_total_relation_size(t.relid))) as cause,
       format('end any old snapshot, then: vacuum %I.%I;', t.schemaname, t.relname) as cure
from pg_stat_user_tables t
where t.schemaname = @schema::text and t.n_dead_tup > greatest(@rows::bigint, t.n_live_tup)
  and coalesce(greatest(t.last_vacuum, t.last_autovacuum), '-infinity') < now() - interval '5 minutes'
union all
select 'autovacuum is off', 'alter system set autovacuum = on; select pg_reload_conf();'
where not current_setting('autovacuum')::boolean
