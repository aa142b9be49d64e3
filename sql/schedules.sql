-- Schedules. Their ticks are worked out in Go.

-- A schedule whose times are unchanged keeps its next tick, and so catches up.
create or replace function set_schedule(
  name text, declared boolean, cron text, zone text, backfill interval, next_at timestamptz,
  task text, payload json, options jsonb, stamp boolean)
returns void language sql security definer set search_path from current as $$
  insert into schedule as s (name, declared, cron, zone, backfill, next_at, task, payload, options, stamp)
  values (name, declared, cron, zone, backfill, next_at, task, payload, options, stamp)
  on conflict (name) do update
  set revision = excluded.revision, declared = excluded.declared, cron = excluded.cron, zone = excluded.zone,
      backfill = excluded.backfill, task = excluded.task, payload = excluded.payload, options = excluded.options,
      stamp = excluded.stamp, declared_by = null, owed_at = null, failures = 0, error = null,
      next_at = case when (s.cron, s.zone) = (excluded.cron, excluded.zone) then coalesce(s.owed_at, s.next_at)
                     else excluded.next_at end
$$;
call pin_plans('set_schedule');

-- Stores a worker's declaration. Given a revision, it replaces only that one, and waits for no lock.
create or replace function declare_schedule(
  worker_id text, replaces bigint, name text, cron text, zone text, backfill interval, next_at timestamptz,
  task text, payload json, options jsonb, stamp boolean)
returns void language plpgsql security definer set search_path from current as $$
begin
  if replaces is null or exists (
    select from schedule s where s.name = declare_schedule.name and s.revision = replaces for no key update skip locked)
  then
    perform set_schedule(name, true, cron, zone, backfill, next_at, task, payload, options, stamp);
    update schedule s set declared_by = worker_id where s.name = declare_schedule.name;
  end if;
end $$;
call pin_plans('declare_schedule');

-- Returns the schedules that a worker should declare again, since what is stored came from a worker
-- that is gone or older. If that isn't recorded, any newer one that lists the name may be the source.
-- The ticks after "since" have yet to be fired.
create or replace function lapsed_schedules(worker_id text, own_schedules text[])
returns table (name text, revision bigint, since timestamptz)
language sql stable security definer set search_path from current as $$
  with newer as materialized (select w.id, w.schedules from newer_workers(worker_id) w)
  select s.name, s.revision, least(coalesce(s.owed_at, s.next_at) - interval '1 microsecond', now())
  from schedule s
  where s.name = any (own_schedules) and s.declared and s.declared_by is distinct from worker_id
    and not exists (select from newer w where coalesce(w.id = s.declared_by, s.name = any (w.schedules)))
$$;
call pin_plans('lapsed_schedules');

create or replace function remove_schedule(of_name text)
returns boolean language plpgsql security definer set search_path from current as $$
begin
  delete from schedule s where s.name = of_name;
  return found;
end $$;
call pin_plans('remove_schedule');

-- Returns schedules that are due, up to a page and a number of bytes.
create or replace function due_schedules(own_schedules text[], floor timestamptz, page integer, max_bytes integer)
returns table (name text, revision bigint, cron text, zone text, backfill interval, next_at timestamptz,
               task text, payload json, options jsonb, stamp boolean, now timestamptz)
language plpgsql security definer set search_path from current as $$
begin
  now := now();
  for name, revision, cron, zone, backfill, next_at, task, payload, options, stamp in
    select s.name, s.revision, s.cron, s.zone, s.backfill, coalesce(s.owed_at, s.next_at), s.task, s.payload, s.options, s.stamp
    from (
      select * from (select * from schedule s where s.name = any (own_schedules) and s.declared and s.next_at <= now()
                     order by s.next_at limit page for no key update skip locked) declared
      union all
      select * from (select * from schedule s where not s.declared and s.next_at between floor and now()
                     order by s.next_at limit page for no key update skip locked) made
    ) s
    order by s.next_at limit page
  loop
    return next;
    max_bytes := max_bytes - octet_length(payload::text) - coalesce(octet_length(options::text), 0);
    exit when max_bytes <= 0;
  end loop;
end $$;
call pin_plans('due_schedules');

-- Moves schedules on and enqueues their ticks, each owned by its schedule's revision. Of workers
-- that read the same revision, one wins. Returns how many schedules moved.
create or replace function fire_schedules(
  names text[], revisions bigint[], next_ats timestamptz[], owners bigint[], tasks text[], payloads json[], options jsonb[])
returns integer language plpgsql security definer set search_path from current as $$
declare
  won bigint[];
begin
  with moved as (
    update schedule s set next_at = u.next_at, revision = default, owed_at = null, failures = 0, error = null
    from unnest(names, revisions, next_ats) u (name, revision, next_at),
         lateral (select l.ctid from schedule l where l.name = u.name and l.revision = u.revision
                  for no key update skip locked) l
    where s.ctid = l.ctid
    returning u.revision
  )
  select array_agg(m.revision) into won from moved m;
  perform enqueue_owned(won, owners, tasks, payloads, options);
  return coalesce(cardinality(won), 0);
end $$;
call pin_plans('fire_schedules');

-- Puts off schedules that can't fire, for twice as long each time and at most five minutes, and returns
-- how many. The revision stays, so a worker that has read one and can fire it still does.
create or replace function postpone_schedules(names text[], revisions bigint[], errors text[])
returns integer language sql security definer set search_path from current as $$
  with postponed as (
    update schedule s
    set owed_at = coalesce(s.owed_at, s.next_at), failures = s.failures + 1, error = u.error,
        next_at = now() + least(interval '250 milliseconds' * 2 ^ least(s.failures, 20), '5 minutes')
    from unnest(names, revisions, errors) u (name, revision, error),
         lateral (select l.ctid from schedule l where l.name = u.name and l.revision = u.revision and l.next_at <= now()
                  for no key update skip locked) l
    where s.ctid = l.ctid
    returning 1
  )
  select count(*)::integer from postponed
$$;
call pin_plans('postpone_schedules');
