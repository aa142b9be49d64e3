-- Finding work and claiming it.

-- Lists up to "page" streams of each surveyed task, with their first free job. It starts after a
-- given stream, and stops at priority "below". It also says when jobs, markers and schedules next
-- fall due, ignoring what fell due before "floor".
create or replace function look(
  own_tasks text[], own_schedules text[], floor timestamptz,
  surveyed text[], after_priorities bigint[], after_groups text[], below bigint, page integer,
  out tasks text[], out priorities integer[], out groups text[], out due_ats timestamptz[], out ids bigint[],
  out job_due timestamptz, out marker_due timestamptz, out schedule_due timestamptz,
  out now timestamptz, out cost_ns bigint)
language plpgsql stable security definer set search_path from current as $$
begin
  now := clock_timestamp();
  with recursive stream (task, priority, group_name, due_at, id, depth) as (
    select u.task, u.priority, u.group_name collate "C", null::timestamptz, null::bigint, 0
    from unnest(surveyed, after_priorities, after_groups) u (task, priority, group_name)
    union all
    select s.task, head.priority, head.group_name, head.due_at, head.id, s.depth + 1
    from stream s, lateral (
      select j.priority, j.group_name, j.due_at, j.id from job j
      where j.state = 'ready' and j.lease is null and j.task = s.task
        and (j.priority, j.group_name) > (s.priority, s.group_name) and j.priority < below
      order by j.priority, j.group_name, j.due_at, j.id limit 1
    ) head
    where s.depth < page
  )
  select array_agg(s.task), array_agg(s.priority), array_agg(s.group_name), array_agg(s.due_at), array_agg(s.id),
         (select min(first.due_at) from unnest(own_tasks) t (task), lateral (
            select j.due_at from job j where j.state = 'scheduled' and j.task = t.task and j.due_at >= floor
            order by j.due_at limit 1) first),
         (select m.due_at from marker m where m.due_at >= floor order by m.due_at limit 1),
         least((select c.next_at from schedule c where not c.declared and c.next_at >= floor order by c.next_at limit 1),
               (select min(c.next_at) from schedule c where c.name = any (own_schedules)))
  into tasks, priorities, groups, due_ats, ids, job_due, marker_due, schedule_due
  from stream s where s.depth > 0;
  cost_ns := date_part('epoch', clock_timestamp() - now) * 1e9;
end $$;
call pin_plans('look');

-- Reads the first free jobs of each stream, without locking, so that a worker can share out a claim.
create or replace function peek(
  tasks text[], priorities integer[], groups text[], from_due_ats timestamptz[], from_ids bigint[],
  depths integer[], total integer, out picks integer[], out due_ats timestamptz[], out ids bigint[])
language plpgsql stable security definer set search_path from current as $$
begin
  select array_agg(seen.pick), array_agg(seen.due_at), array_agg(seen.id) into picks, due_ats, ids
  from (
    select p.pick, free.due_at, free.id
    from unnest(tasks, priorities, groups, from_due_ats, from_ids, depths)
         with ordinality p (task, priority, group_name, due_at, id, depth, pick),
    lateral (
      select j.due_at, j.id from job j
      where j.state = 'ready' and j.lease is null and j.task = p.task and j.priority = p.priority
        and j.group_name = p.group_name and (j.due_at, j.id) >= (p.due_at, p.id)
      order by j.due_at, j.id limit p.depth
    ) free
    limit total
  ) seen;
end $$;
call pin_plans('peek');

-- Workers that claim ahead do so one at a time, or each would try the lock on every row of the others:
-- 32 workers drain at least a fifth faster for it. It is only an economy, so the wait is short. The lock
-- changes every five seconds, or a claim that is stuck on a frozen client would cost every later one
-- that second.
create or replace function await_turn(task text) returns void language plpgsql set lock_timeout = '1s' as $$
begin
  perform pg_advisory_xact_lock(hashtext(current_schema()), hashtext(task || floor(date_part('epoch', now()) / 5)));
exception when lock_not_available then
  null;
end $$;

-- Takes up to its quota from each picked stream, in order, until "total" jobs or "max_bytes" are
-- reached. Limited jobs, "room" of them at most, get a lease of their own, so that counting them
-- never reads the others. Rows come in no order. "details" has the rarer fields of a JobInfo, by their
-- names in JSON. A row with no id tells, in "details", what a limit did to its pick.
create or replace function claim_jobs(
  tasks text[], priorities integer[], groups text[], from_due_ats timestamptz[], from_ids bigint[], quotas integer[],
  worker_id text, lease_for interval, total integer, room integer, max_bytes integer, job_order integer[])
returns table (task text, priority integer, group_name text, lease bigint, id bigint, address tid, due_at timestamptz,
               run_at timestamptz, created_at timestamptz, payload json, lane text, attempts integer,
               crash_record text, details json)
language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  plain_lease bigint := nextval('lease_id');
  limited_lease bigint;
  leases bigint[]; -- by pick, if any is limited
  allowed jsonb;
  tids tid[];
  ids bigint[];
  picks integer[];
  sizes integer[];
  bytes bigint;
begin
  if total > room then
    perform await_turn(tasks[1]);
  end if;
  if exists (select from limit_rule) or exists (select from hold) then
    allowed := allowances(tasks, groups);
  end if;
  if allowed is not null then
    limited_lease := nextval('lease_id');
    for i in 1 .. cardinality(tasks) loop
      leases[i] := case when governs(allowed, tasks[i], groups[i]) then limited_lease else plain_lease end;
    end loop;
    quotas := share_limits(allowed, tasks, groups, quotas, coalesce(job_order, array_fill(1, array[quotas[1]])), room);
    return query
    select u.task, u.priority, u.group_name, null::bigint, null::bigint, null::tid, null::timestamptz,
           null::timestamptz, null::timestamptz, null::json, null::text, null::integer, null::text,
           json_build_object('granted', u.quota, 'spent', split_part(s.spent, ':', 1), 'wait', allowed -> s.spent -> 'wait')
    from unnest(tasks, priorities, groups, quotas, leases) u (task, priority, group_name, quota, lease),
         lateral (select case when allowed -> ('task:' || u.task) -> 'left' = '0' then 'task:' || u.task
                              when allowed -> ('group:' || u.group_name) -> 'left' = '0' then 'group:' || u.group_name
                         end) s (spent)
    where u.lease = limited_lease;
  end if;

  select array_agg(l.tid), array_agg(l.id), array_agg(l.pick), array_agg(l.size), sum(l.size)
  into tids, ids, picks, sizes, bytes
  from (
    select p.pick, free.*
    from (select unnest(tasks), unnest(priorities), unnest(groups), unnest(from_due_ats), unnest(from_ids),
                 unnest(quotas), generate_series(1, cardinality(tasks))) p (task, priority, group_name, due_at, id, quota, pick),
    lateral (
      select j.ctid as tid, j.id, j.size + coalesce(pg_column_size(j.meta), 0) + coalesce(pg_column_size(j.errors), 0) as size
      from job j
      where j.state = 'ready' and j.lease is null and j.task = p.task and j.priority = p.priority
        and j.group_name = p.group_name and (j.due_at, j.id) >= (p.due_at, p.id)
      order by j.due_at, j.id limit p.quota
      for no key update skip locked
    ) free
    limit total
  ) l;
  if tids is null then
    return;
  elsif bytes > max_bytes then
    select count(*) into total
    from (select sum(u.size) over (rows unbounded preceding) - u.size from unnest(sizes) u (size)) s (before)
    where s.before < max_bytes;
    tids := tids[:total]; ids := ids[:total]; picks := picks[:total];
  end if;

  if limited_lease is null then
    insert into lease (id, worker, claimed_at, expires_at, tasks, groups, job_ids)
    values (plain_lease, worker_id, now, clock_timestamp() + lease_for, tasks, groups, ids);
  else
    insert into lease (id, worker, claimed_at, expires_at, tasks, groups, job_ids)
    select p.lease, worker_id, now, clock_timestamp() + lease_for, p.tasks, p.groups, c.ids
    from (select u.lease, array_agg(u.task) as tasks, array_agg(u.group_name) as groups
          from unnest(leases, tasks, groups, quotas) u (lease, task, group_name, quota)
          where u.quota > 0 group by 1) p,
         lateral (select array_agg(u.id) as ids from (select unnest(ids), unnest(picks)) u (id, pick)
                  where leases[u.pick] = p.lease) c
    where c.ids is not null;
  end if;

  return query
  update job j
  set lease = case when allowed is not null and governs(allowed, j.task, j.group_name) then limited_lease else plain_lease end
  where j.ctid = any (tids)
  returning j.task, j.priority, j.group_name, j.lease, j.id, j.ctid, j.due_at, coalesce(j.run_at, j.created_at), j.created_at,
    j.payload, j.lane, j.attempts, crash_record(j.crashes),
    case when num_nonnulls(j.key, j.max_attempts, j.meta, j.tick, j.parents, j.errors) > 0 then
      json_build_object('key', j.key, 'max_attempts', j.max_attempts, 'meta', j.meta, 'tick', j.tick, 'errors', j.errors,
                        'parents', j.parents, 'parents_dead', j.parents_dead, 'parents_canceled', j.parents_canceled)
    end;

  if limited_lease is not null then
    perform charge_lease(limited_lease, allowed);
  end if;
end $$;
call pin_plans('claim_jobs');
