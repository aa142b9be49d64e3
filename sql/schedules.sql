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
      stamp = excluded.stamp,
      next_at = case when (s.cron, s.zone) = (excluded.cron, excluded.zone) then s.next_at else excluded.next_at end
$$;
call pin_plans('set_schedule');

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
language sql security definer set search_path from current as $$
  select d.name, d.revision, d.cron, d.zone, d.backfill, d.next_at, d.task, d.payload, d.options, d.stamp, now()
  from (
    select s.*, sum(octet_length(s.payload::text)) over (rows between unbounded preceding and 1 preceding) as before
    from (
      select * from (select * from schedule s where s.name = any (own_schedules) and s.declared and s.next_at <= now()
                     for no key update skip locked) declared
      union all
      select * from (select * from schedule s where not s.declared and s.next_at between floor and now()
                     order by s.next_at limit page for no key update skip locked) made
    ) s
  ) d
  where coalesce(d.before, 0) < max_bytes
$$;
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
    update schedule s set next_at = u.next_at, revision = default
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
