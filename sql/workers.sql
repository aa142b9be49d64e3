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

-- Returns the leases that were renewed.
create or replace function renew(lease_ids bigint[], lease_for interval)
returns bigint[] language plpgsql security definer set search_path from current as $$
declare
  live bigint[] := array(
    select l.id from lease l where l.id = any (lease_ids) and not l.revoked order by l.id for no key update);
begin
  update lease l set expires_at = clock_timestamp() + lease_for where l.id = any (live);
  return live;
end $$;
call pin_plans('renew');
