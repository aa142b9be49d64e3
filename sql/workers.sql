-- What workers tell the database about themselves.

-- Also serves as the heartbeat.
create or replace function register_worker(
  worker_id text, host text, pid integer, tasks text[], schedules text[], concurrency integer, lease_for interval)
returns void language sql security definer set search_path from current as $$
  insert into worker (id, host, pid, tasks, schedules, concurrency, started_at, seen_at, expires_at)
  values (worker_id, host, pid, tasks, schedules, concurrency, now(), now(), now() + lease_for)
  on conflict (id) do update set seen_at = excluded.seen_at, expires_at = excluded.expires_at
$$;
call pin_plans('register_worker');

create or replace function declare_tasks(names text[], max_attempts integer[], keeps interval[])
returns void language sql security definer set search_path from current as $$
  insert into task (name, max_attempts, keep) select * from unnest(names, max_attempts, keeps) order by 1
  on conflict (name) do update set max_attempts = excluded.max_attempts, keep = excluded.keep
$$;
call pin_plans('declare_tasks');

-- The live workers that started after a given one. Their declarations outrank its own.
create or replace function newer_workers(worker_id text) returns setof worker language sql stable as $$
  select w.* from worker w
  where w.expires_at > now() and (w.started_at, w.id) > (select own.started_at, own.id from worker own where own.id = worker_id)
$$;

-- Restores a worker's declarations of those tasks for which it is the newest. Its plan isn't pinned:
-- reading the whole table once costs less than a probe for each of many tasks.
create or replace function redeclare_tasks(worker_id text, names text[], max_attempts integer[], keeps interval[])
returns void language sql security definer set search_path from current as $$
  with differing as materialized (
    select u.* from unnest(names, max_attempts, keeps) u (name, max_attempts, keep)
    except
    select t.name, t.max_attempts, t.keep from task t
  )
  update task t set max_attempts = d.max_attempts, keep = d.keep
  from differing d, lateral (
    select l.ctid from task l
    where l.name = d.name and not exists (select from newer_workers(worker_id) w where d.name = any (w.tasks))
    for no key update skip locked) l
  where t.ctid = l.ctid
$$;

create or replace function unregister_worker(worker_id text)
returns void language sql security definer set search_path from current as $$
  delete from worker w where w.id = worker_id
$$;
call pin_plans('unregister_worker');

create or replace function record_activity(tasks text[], succeeded bigint[], failed bigint[], lags interval[])
returns void language sql security definer set search_path from current as $$
  insert into activity as a (minute, task, succeeded, failed, max_lag)
  select date_trunc('minute', now(), 'UTC'), u.* from unnest(tasks, succeeded, failed, lags) u order by 2
  on conflict (minute, task) do update set succeeded = a.succeeded + excluded.succeeded,
    failed = a.failed + excluded.failed, max_lag = greatest(a.max_lag, excluded.max_lag)
$$;
call pin_plans('record_activity');

-- Renews a worker's leases and its own row, and waits for no row's lock: a lease that is locked is neither
-- renewed nor lost. It also renews those claimed since a time, whose ids are still on their way to the worker.
create or replace function renew_leases(
  worker_id text, lease_ids bigint[], lease_for interval, claimed_since timestamptz,
  out renewed bigint[], out lost bigint[], out known boolean)
language plpgsql security definer set search_path from current as $$
declare
  live bigint[] := array(select l.id from lease l where l.id = any (lease_ids) and l.worker = worker_id and not l.revoked);
begin
  lost := array(select unnest(lease_ids) except select unnest(live));
  if claimed_since is not null then
    live := live || array(
      select l.id from lease l where l.expires_at > claimed_since and l.claimed_at >= claimed_since and l.worker = worker_id);
  end if;
  renewed := array(select l.id from lease l where l.id = any (live) and not l.revoked for no key update skip locked);
  update lease l set expires_at = clock_timestamp() + lease_for where l.id = any (renewed);

  known := exists (select from worker w where w.id = worker_id);
  update worker w set seen_at = clock_timestamp(), expires_at = clock_timestamp() + lease_for
  where w.id = (select f.id from worker f where f.id = worker_id for no key update skip locked);
end $$;
call pin_plans('renew_leases');

create or replace function any_lease_expired()
returns boolean language sql stable security definer set search_path from current as $$
  select exists (select from lease l where l.expires_at < now() and not l.revoked)
$$;
call pin_plans('any_lease_expired');

-- Begins each of a worker's transactions. Two settings decide how values are read and written as text.
-- A statement timeout would count the time that a reply takes to send, and stop for good any work whose
-- smallest page is too much for it. The lock holds up nobody: it shows, in pg_locks, whose transaction this is.
create or replace function begin_call(worker_id text, unread_ms integer)
returns void language plpgsql set search_path from current as $$
begin
  perform set_config('datestyle', 'ISO', true), set_config('array_nulls', 'on', true),
    set_config('statement_timeout', '0', true),
    case when version() like '%linux%' then set_config('tcp_user_timeout', unread_ms::text, true) end,
    pg_advisory_xact_lock_shared(hashtext(current_schema() || ' calls'), hashtext(worker_id));
end $$;

-- Whether a backend is in a transaction of a worker that has expired.
create or replace function serves_expired_worker(backend integer, expired_before timestamptz)
returns boolean language sql security definer set search_path from current as $$
  select exists (
    select from pg_locks l
    where l.pid = backend and l.locktype = 'advisory' and l.classid = hashtext(current_schema() || ' calls')::oid
      and l.objid not in (select hashtext(w.id)::oid from worker w where w.expires_at >= expired_before))
$$;

-- A backend commits only once it has sent its reply, so a worker that freezes in the middle of a large one
-- would keep its locks for ever. This ends such backends, through any pooler or socket, and returns how many.
-- It runs as the caller, who may end those of its own role. The others end by tcp_user_timeout.
create or replace function end_frozen_calls(expired_before timestamptz)
returns integer language plpgsql set search_path from current as $$
declare
  backend integer;
  ended integer := 0;
begin
  for backend in
    select a.pid from pg_stat_get_activity(null) a
    where a.state = 'active' and a.wait_event_type = 'Client' and a.xact_start + interval '1 second' < expired_before
      and a.datid = (select d.oid from pg_database d where d.datname = current_database())
  loop
    begin
      if serves_expired_worker(backend, expired_before) then
        ended := ended + pg_terminate_backend(backend)::integer;
      end if;
    exception when insufficient_privilege then
      null;
    end;
  end loop;
  return ended;
end $$;
