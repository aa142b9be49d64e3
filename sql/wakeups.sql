-- Notifications. The channel is the schema's name, and the payload is one of:
--   ""           there may be new jobs
--   "only:TASK"  the "" that follows is for that task alone
--   "all"        the same transaction has new jobs of other tasks after all
--   "control"    a job was canceled, or a limit changed

-- Takes an advisory lock of this queue's until the commit, if it is free.
create or replace function try_lock(purpose text) returns boolean language sql as $$
  select pg_try_advisory_xact_lock(hashtext(current_schema()), hashtext(purpose))
$$;

create or replace function notifying() returns boolean language sql stable as $$
  select coalesce(lower(nullif(current_setting('pgwork.notify', true), '')) not in ('off', 'false', '0'), notifies_by_default())
$$;

-- Returns whether notifications are on.
create or replace function notify(topic text, channel text default null) returns boolean
language plpgsql security definer set search_path from current as $$
begin
  perform pg_notify(coalesce(channel, current_schema()), topic) where notifying();
  return found;
end $$;

-- Wakes the workers of a task, or all for null, from a transaction that is about to commit.
--
-- A notifying commit holds a cluster-wide lock through its flush, so at most two transactions notify
-- at a time: one for its task, and one for all. The others keep quiet, and a woken worker looks
-- again a few times to find their jobs. An "early" caller isn't about to commit, and takes no lock.
-- The setting pgwork.woken keeps what this transaction has asked for, as "SCHEMA/TASK" or "SCHEMA/".
-- Returns whether this call added to that. Every enqueue pays for it, and an assignment costs less than PERFORM.
create or replace function wake_workers(task text, early boolean default false) returns boolean language plpgsql as $$
declare
  everyone text := current_schema() || '/';
  woken text := current_setting('pgwork.woken', true);
  ignored text;
begin
  if woken in (everyone, everyone || task) then
    return false;
  elsif starts_with(woken, everyone) then
    task := null;
  end if;
  if not notifying() or (task is not null and not early and not try_lock('wake:' || task)) then
    null;
  elsif task is not null and (early or try_lock('wake one')) then
    ignored := pg_notify(current_schema(), 'only:' || task)::text || pg_notify(current_schema(), '')::text;
  elsif early or try_lock('wake') then
    ignored := pg_notify(current_schema(), case when starts_with(woken, everyone) then 'all' else '' end)::text;
  end if;
  return set_config('pgwork.woken', everyone || coalesce(task, ''), true) is not null;
end $$;

-- The task that this transaction has woken: null for none, and '' for all.
create or replace function woken_task() returns text language sql as $$
  select substr(nullif(current_setting('pgwork.woken', true), ''), length(current_schema()) + 2)
$$;

-- Wakes workers for an application's transaction, as a deferred trigger.
--
-- SET CONSTRAINTS can fire it long before the commit. Taking a lock then would silence other
-- producers meanwhile, and their jobs would wait for a poll: up to a second, in place of 2 ms.
-- So it counts as early if it fires inside a statement, or if the statement may be that one.
create or replace function wake_at_commit() returns trigger
language plpgsql security definer set search_path from current as $$
declare
  task text;
  stack text;
  ignored boolean;
begin
  if tg_table_name = 'job' then
    task := new.task;
  end if;
  if current_setting('pgwork.woken', true) in (tg_table_schema || '/', tg_table_schema || '/' || task) then
    return null; -- the statement's text may be long, so it is searched only once
  end if;
  get diagnostics stack = pg_context;
  ignored := wake_workers(task, strpos(stack, e'\n') > 0 or current_query() collate "C" ilike '%set%constraints%immediate%');
  return null;
end $$;

-- Creating a trigger locks its table, so that is done only for a new queue.
do $$
begin
  if installed_version() = 0 then
    create constraint trigger ring after insert on job deferrable initially deferred
      for each row when (new.rings) execute function wake_at_commit();
    create constraint trigger ring after insert on marker deferrable initially deferred
      for each row when (new.rings) execute function wake_at_commit();
    create constraint trigger ring after insert or update of cron on schedule deferrable initially deferred
      for each row execute function wake_at_commit();
  end if;
end $$;
