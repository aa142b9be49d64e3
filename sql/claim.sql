-- Claiming.

-- Workers that claim ahead do so one at a time, or each would try the lock on every row of the others:
-- 32 workers drain at least a fifth faster for it. It is only an economy, so the wait is short. The lock
-- changes every five seconds, or a claim that is stuck on a frozen client would cost every later one
-- that second.
create or replace function await_other_claims(task text) returns void language plpgsql set lock_timeout = '1s' as $$
begin
  perform pg_advisory_xact_lock(hashtext(current_schema()), hashtext(task || floor(date_part('epoch', now()) / 5)));
exception when lock_not_available then
  null;
end $$;

-- A sequence goes back in a failover or a restore, and a stale worker's lease id could then be issued
-- to another. So the id is the time in microseconds, and the sequence only parts claims within one.
create or replace function new_lease_id() returns bigint language sql as $$
  select (extract(epoch from clock_timestamp()) * 1000000)::bigint << 11 | (nextval('lease_id') & 2047)
$$;

-- Passes to note_wanted the first jobs of those streams that a claim read, if it didn't get them. There
-- may be many groups, so a group's stream is checked only if it gave nothing.
create or replace function note_skipped(
  tasks text[], priorities integer[], groups text[], from_due_ats timestamptz[], from_ids bigint[], quotas integer[],
  ids bigint[], picks integer[]) returns void language plpgsql as $$
begin
  perform note_wanted(array_agg(head.id))
  from (select unnest(tasks), unnest(priorities), unnest(groups), unnest(from_due_ats), unnest(from_ids),
               unnest(quotas), generate_series(1, cardinality(tasks))) p (task, priority, group_name, due_at, id, quota, pick),
  lateral (
    select j.id, j.key from job j
    where j.state = 'ready' and j.lease is null and j.task = p.task and j.priority = p.priority
      and j.group_name = p.group_name and (j.due_at, j.id) >= (p.due_at, p.id)
    order by j.due_at, j.id limit 1
  ) head
  where p.quota > 0 and (p.group_name = '' or (p.pick in (select unnest(picks))) is not true)
    and head.key is not null and head.id is distinct from ids[array_position(picks, p.pick)]
  having count(*) > 0;
end $$;

-- Takes out of "job_order" the picks whose group has a turn due at a better priority, for one of the
-- "rivals", that isn't picked. It was put off when the worker looked, and the group's limit is for it first.
create or replace function without_outranked(
  job_order integer[], rivals text[], tasks text[], priorities integer[], groups text[], turn_ats timestamptz[], quotas integer[])
returns integer[] language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
begin
  return array(
    select o.pick from unnest(job_order) o (pick)
    where (o.pick in (
      select p.pick
      from unnest(priorities, groups, turn_ats, quotas) with ordinality p (priority, group_name, since, quota, pick), lateral (
        select from turn t
        where p.quota > 0 and t.group_name = p.group_name and t.due_at between p.since and now
          and t.priority + 0 < p.priority and t.task || '' = any (rivals)
          and ((t.task, t.priority, t.group_name) in (select unnest(tasks), unnest(priorities), unnest(groups))) is not true
        order by t.due_at desc limit 1) better
    )) is not true);
end $$;

-- Takes up to its quota from each picked stream, in order, until "total" jobs or "max_bytes" are
-- reached. Limits cut the quotas; see share_limits. "turn_ats" says when each group's turn fell due,
-- and "rivals" are the worker's tasks that may have more urgent jobs than some pick.
--
-- Rows come in no order. "details" has the rarer fields of a JobInfo, by their names in JSON. If a
-- limit or a hold governs any pick, one more row, with no id, says in "details" what they did.
create or replace function claim_jobs(
  tasks text[], priorities integer[], groups text[], from_due_ats timestamptz[], from_ids bigint[], quotas integer[],
  turn_ats timestamptz[], worker_id text, lease_for interval, total integer, room integer, max_bytes integer, job_order integer[],
  rivals text[])
returns table (task text, priority integer, group_name text, lease bigint, id bigint, address tid, due_at timestamptz,
               run_at timestamptz, created_at timestamptz, payload json, lane text, attempts integer,
               crash_record text, details json)
language plpgsql security definer set search_path from current as $$
declare
  now timestamptz;
  lease_id bigint;
  grouped boolean := '' <> any (groups);
  allowances allowance[];
  busy boolean;
  of_task integer[];
  of_group integer[];
  retry_ats timestamptz[];
  tids tid[];
  ids bigint[];
  picks integer[];
  sizes integer[];
  bytes bigint;
  taken integer[];
  pick integer;
begin
  if total > room then
    perform await_other_claims(tasks[1]);
  end if;
  if exists (select from limit_rule) or exists (select from hold) then
    select * into allowances, busy from read_allowances(tasks, groups);
  end if;
  if allowances is not null then
    job_order := coalesce(job_order, array_fill(1, array[quotas[1]]));
    if rivals is not null then
      job_order := without_outranked(job_order, rivals, tasks, priorities, groups, turn_ats, quotas);
    end if;
    select * into quotas, of_task, of_group from share_limits(allowances, tasks, groups, quotas, job_order, room);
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
  if cardinality(tasks) > 1 or ids[1] is distinct from from_ids[1] then
    perform note_skipped(tasks, priorities, groups, from_due_ats, from_ids,
                         case when cardinality(ids) = total then quotas[:picks[total]] else quotas end, ids, picks);
  end if;
  if bytes > max_bytes then
    select count(*) into total
    from (select sum(u.size) over (rows unbounded preceding) - u.size from unnest(sizes) u (size)) s (before)
    where s.before < max_bytes;
    tids := tids[:total]; ids := ids[:total]; picks := picks[:total];
  end if;

  if tids is not null then
    lease_id := new_lease_id();
    return query
    update job j set lease = lease_id where j.ctid = any (tids)
    returning j.task, j.priority, j.group_name, j.lease, j.id, j.ctid, j.due_at, coalesce(j.run_at, j.created_at), j.created_at,
      j.payload, j.lane, j.attempts, crash_record(j.crashes),
      case when num_nonnulls(j.key, j.max_attempts, j.meta, j.tick, j.parents, j.errors) > 0 then
        json_build_object('key', j.key, 'max_attempts', j.max_attempts, 'meta', j.meta, 'tick', j.tick, 'errors', j.errors,
                          'parents', j.parents, 'parents_dead', j.parents_dead, 'parents_canceled', j.parents_canceled)
      end;
  end if;
  now := clock_timestamp();
  if tids is not null then
    insert into lease (id, worker, claimed_at, expires_at, tasks, groups, job_ids)
    values (lease_id, worker_id, now, now + lease_for, tasks, groups, ids);
  end if;
  if allowances is null and not grouped then
    return;
  end if;

  taken := array_fill(0, array[cardinality(tasks)]);
  foreach pick in array coalesce(picks, '{}') loop
    taken[pick] := taken[pick] + 1;
  end loop;
  if allowances is not null then
    retry_ats := spend_allowances(allowances, of_task, of_group, taken, now);
    select json_agg(case when coalesce(p.t, p.g) is not null then json_build_object(
             'busy', busy, 'by_task', p.t is not null, 'group_held', retry_ats[p.g] is not null, 'task_held', retry_ats[p.t] is not null,
             'task_wait', case when isfinite(retry_ats[p.t]) then date_part('epoch', retry_ats[p.t] - now) end) end)
    into details from (select unnest(of_task), unnest(of_group)) p (t, g);
    return next;
  end if;
  if grouped then
    perform replace_turns(tasks, priorities, groups, turn_ats, array(
      select case when p.group_name = '' then null
                  -- The end of a job makes it due sooner.
                  when retry_ats[p.g] = 'infinity' then now + interval '5 minutes'
                  when retry_ats[p.g] is not null then retry_ats[p.g]
                  when p.group_name in (select groups[i] from generate_subscripts(taken, 1) i where taken[i] > 0) then now
                  -- Its stream is empty, or its jobs are locked.
                  when p.quota > 0 and coalesce(bytes, 0) <= max_bytes then now + interval '100 milliseconds' end
      from (select unnest(groups), unnest(quotas), unnest(of_group)) p (group_name, quota, g)));
  end if;
end $$;
call pin_plans('claim_jobs');
