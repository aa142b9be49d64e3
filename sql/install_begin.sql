-- Prepares an installation or an upgrade. Settings named pgwork.install_* carry its state, and
-- install_end.sql drops the routines that are made here.

-- From here on names resolve through search_path, which each entry point pins with "from current".
do $$
declare
  schema text := coalesce(nullif(current_setting('pgwork.install_schema', true), ''), 'pgwork');
  installed record;
begin
  perform pg_catalog.pg_advisory_xact_lock(pg_catalog.hashtext(schema), pg_catalog.hashtext('migrate'));
  perform pg_catalog.set_config('pgwork.install_caller_path', pg_catalog.current_setting('search_path'), true);
  schema := pg_catalog.quote_ident(schema);
  if not exists (select from pg_catalog.pg_namespace n where pg_catalog.quote_ident(n.nspname) = schema) then
    execute 'create schema ' || schema; -- "if not exists" would need a privilege that an owner may lack
  end if;
  perform pg_catalog.set_config('search_path', schema || ', pg_temp', true);

  if to_regprocedure(schema || '.schema_version()') is not null then
    installed := schema_version();
  elsif exists (select from pg_proc where pronamespace = schema::regnamespace)
     or exists (select from pg_class where relnamespace = schema::regnamespace and relname ~
       '^(jobs?|job_.*|lease.*|edge.*|marker|step|limit_rule|charge.*|hold|schedule.*|task|worker|activity|turn.*|usage|limit_change.*|audit|lane_cursor.*)$') then
    raise exception 'pgwork: schema % holds functions or tables that the queue would take for its own', schema
      using hint = 'Give the queue a schema of its own.';
  else
    select 0 as version, 0 as oldest_client into installed;
  end if;
  perform set_config('pgwork.install_from', installed.version::text, true),
          set_config('pgwork.install_oldest_client', installed.oldest_client::text, true),
          set_config('pgwork.install_migrations', '[]', true);
end $$;

-- The version that was there before this script, or 0.
create function installed_version() returns integer language sql as $$
  select current_setting('pgwork.install_from')::integer
$$;

-- The migrations that the script holds. Their number gives its version.
create function migrations() returns table (version bigint, oldest_client integer, tables text[], changes text)
language sql as $$
  select m.n + 1, m.oldest_client, m.tables, m.changes
  from rows from (jsonb_to_recordset(current_setting('pgwork.install_migrations')::jsonb)
                  as (oldest_client integer, tables text[], changes text))
       with ordinality m (oldest_client, tables, changes, n)
$$;

create function script_version() returns integer language sql as $$
  select coalesce(max(m.version), 1)::integer from migrations() m
$$;

-- Declares the step to the next version. "tables" are the existing ones that its changes alter, in
-- the order in which to lock them. Programs older than "oldest_client" can't run on the result.
create procedure add_migration(oldest_client integer, tables text[], changes text) language sql as $$
  select set_config('pgwork.install_migrations', (current_setting('pgwork.install_migrations')::jsonb ||
    jsonb_build_object('oldest_client', oldest_client, 'tables', tables, 'changes', changes))::text, true)
$$;

-- Takes exclusive locks on the jobs view and on these tables, beside running workers.
--
-- Everyone else queues behind a request for such a lock, and workers take tables in more than one
-- order. So a try gives up, and lets go of all that it got, well within deadlock_timeout. The next
-- comes once the transactions that were in the way have ended: a long one stalls the queue only once.
create procedure lock_tables(tables text[]) language plpgsql set lock_timeout = '1min' as $$
declare
  give_up_at timestamptz := clock_timestamp() + interval '1 minute';
  try_until timestamptz;
  relation text;
  blockers text[];
  blocking_pids text;
begin
  -- This lock holds up no job, so it can wait the deadlock_timeout after which autovacuum gives way.
  foreach relation in array tables loop
    execute format('lock table %I in share update exclusive mode', relation);
  end loop;
  tables := 'jobs'::text || tables;
  loop
    begin
      try_until := clock_timestamp() + least('400 ms', current_setting('deadlock_timeout')::interval / 2);
      foreach relation in array tables loop
        perform set_config('lock_timeout',
          greatest(1, ceil(extract(epoch from try_until - clock_timestamp()) * 1000))::text, true);
        -- LOCK on a view would lock the tables under it too.
        execute case relation when 'jobs' then 'alter view jobs reset (check_option)' else format('lock table %I', relation) end;
      end loop;
      return;
    exception when lock_not_available or deadlock_detected then
      blockers := null;
    end;
    loop
      perform pg_sleep(0.05);
      select array_agg(l.virtualtransaction), string_agg(distinct l.pid::text, ', ') into blockers, blocking_pids
      from pg_locks l
      where l.relation = any (tables::regclass[]) and l.pid is distinct from pg_backend_pid()
        and l.database = (select d.oid from pg_database d where d.datname = current_database())
        and (blockers is null or l.virtualtransaction = any (blockers));
      if clock_timestamp() > give_up_at then
        raise lock_not_available using message = 'pgwork: long transactions kept the upgrade from its locks for a minute',
          hint = format('Nothing was changed. End them (process ids: %s), and run it again.', coalesce(blocking_pids, 'unknown'));
      end if;
      exit when blockers is null;
    end loop;
  end loop;
end $$;

-- Brings the tables of an existing queue up to date. All locks are taken first, so that none is
-- held while it waits for another.
create procedure run_migrations() language plpgsql as $$
declare
  changes text;
begin
  if installed_version() > script_version() then
    raise exception 'pgwork: schema % is newer than this script', quote_ident(current_schema());
  elsif installed_version() > 0 then
    call lock_tables(pending_tables());
    for changes in select m.changes from migrations() m where m.version > installed_version() order by m.version loop
      execute changes;
    end loop;
  end if;
end $$;

create function pending_tables() returns text[] language sql as $$
  select array(select t.name from migrations() m, unnest(m.tables) with ordinality t (name, n)
               where m.version > installed_version() and to_regclass(quote_ident(t.name)) is not null
               order by m.version, t.n)
$$;

-- For tables whose rows all die young. Truncation would take an exclusive lock.
create procedure vacuum_eagerly(variadic tables text[]) language plpgsql as $$
declare
  relation text;
begin
  foreach relation in array tables loop
    execute format('alter table %I set (vacuum_truncate = off, toast.vacuum_truncate = off,
      vacuum_index_cleanup = on, autovacuum_vacuum_scale_factor = 0.02,
      autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_limit = 2000)', relation);
  end loop;
end $$;

-- Leaves a function, and all that it calls, with index scans and nested loops, planned once. Each
-- setting costs a call some time, so the entry points that only insert do without.
create procedure pin_plans(function regproc) language plpgsql as $$
begin
  execute format('alter function %s set plan_cache_mode = force_generic_plan set jit = off set work_mem = 32768
    set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
    set enable_mergejoin = off set enable_memoize = off set max_parallel_workers_per_gather = 0', function::oid::regprocedure);
end $$;
