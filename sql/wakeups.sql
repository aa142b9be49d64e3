-- Notifications. The channel is the schema's name. An empty payload says that there may be new jobs,
-- and "control" that a job was canceled or a limit changed. "set pgwork.notify = off" silences all.

-- Takes an advisory lock of this queue's until the commit, if it is free.
create or replace function try_lock(purpose text) returns boolean language sql as $$
  select pg_try_advisory_xact_lock(hashtext(current_schema()), hashtext(purpose))
$$;

create or replace function notifying() returns boolean language sql stable as $$
  select coalesce(lower(current_setting('pgwork.notify', true)) not in ('off', 'false', '0'), true)
$$;

-- Returns whether notifications are on.
create or replace function notify(topic text, channel text default null) returns boolean
language plpgsql security definer set search_path from current as $$
begin
  perform pg_notify(coalesce(channel, current_schema()), topic) where notifying();
  return found;
end $$;

-- Wakes workers, from a transaction that is about to commit. A notifying commit holds a
-- cluster-wide lock through its flush, so only one transaction at a time notifies. A woken worker
-- looks again a few times, for those that kept quiet.
create or replace function wake() returns void language plpgsql as $$
begin
  if notifying() and try_lock('wake') then
    perform pg_notify(current_schema(), '');
  end if;
end $$;

-- Wakes workers for an application's transaction, once, as a deferred trigger.
--
-- SET CONSTRAINTS can fire it long before the commit. Taking wake's lock then would silence every
-- other producer meanwhile, and their jobs would wait for a poll: up to a second, in place of 2 ms.
-- So it notifies without the lock if it fires inside a statement, or if the statement may be that one.
create or replace function wake_at_commit() returns trigger
language plpgsql security definer set search_path from current as $$
declare
  stack text;
begin
  if current_setting('pgwork.woken_schema', true) = tg_table_schema then
    return null;
  end if;
  get diagnostics stack = pg_context;
  if strpos(stack, e'\n') > 0 or current_query() collate "C" ilike '%set%constraints%immediate%' then
    perform notify('');
  else
    perform wake();
  end if;
  stack := set_config('pgwork.woken_schema', tg_table_schema, true); -- an assignment costs less than PERFORM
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
