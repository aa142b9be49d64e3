-- Limits on concurrency and rate, and holds.

-- The rule for a task or group: its own, or for a group the longest pattern that matches.
create or replace function rule_for(of_scope text, of_name text) returns setof limit_rule language sql stable as $$
  (select * from limit_rule r where r.scope = of_scope and r.name = of_name)
  union all
  (select * from (select * from limit_rule r where right(r.name, 1) = '*' order by length(r.name) desc offset 0) r
   where of_scope = 'group' and of_name <> '' and r.scope = 'group' and starts_with(of_name, left(r.name, -1)))
  limit 1
$$;

-- A little longer than asked, so that starts, which trail claims unevenly, keep the rate too.
create or replace function rate_window(per interval) returns interval language sql immutable as $$
  select per + least(per / 50, interval '50 milliseconds')
$$;

-- For each of these tasks and groups that has a limit or a hold, by "scope:name": how many more jobs
-- it may start ("left") and, if none, the seconds until that changes ("wait"; null for when a job
-- ends). The limits stay locked until the commit. One that another claim has locked allows nothing for 2 ms.
create or replace function allowances(tasks text[], groups text[]) returns jsonb language plpgsql as $$
declare
  ruled jsonb;
  counted_tasks text[];
  counted_groups text[];
  running jsonb;
  now timestamptz := clock_timestamp();
begin
  select jsonb_agg(jsonb_build_object(
           'scope', s.scope, 'name', s.name, 'concurrency', r.concurrency, 'rate', r.rate, 'span', rate_window(r.per),
           'wait', case when h.until is not null then extract(epoch from least(h.until, now + interval '1 day') - now)
                        when not try_lock('limit' || (hashtext(s.name) & 31)) then 0.002 end)),
         array_agg(s.name) filter (where r.concurrency is not null and s.scope = 'task'),
         array_agg(s.name) filter (where r.concurrency is not null and s.scope = 'group')
  into ruled, counted_tasks, counted_groups
  from (select 'task', unnest(tasks) union select 'group', unnest(groups)) s (scope, name)
  left join lateral rule_for(s.scope, s.name) r on true
  left join lateral (select h.until from hold h where h.scope = s.scope and h.name = s.name and h.until > now
                     order by h.until desc limit 1) h on true
  where r.name is not null or h.until is not null;
  if ruled is null then
    return null;
  end if;

  -- Usage is read only now, under the locks. Counting leases leaves no counter to drift in a crash.
  if counted_tasks is not null or counted_groups is not null then
    select jsonb_object_agg(c.name, c.jobs) into running
    from (
      select n.name, count(*) as jobs
      from lease l,
           lateral (select j.task, j.group_name from job j where j.id = any (l.job_ids) and j.lease = l.id offset 0) j,
           lateral (values ('task:' || j.task), ('group:' || j.group_name)) n (name)
      where l.expires_at > now and (l.tasks && counted_tasks or l.groups && counted_groups)
      group by 1
    ) c;
  end if;
  return (
    select jsonb_object_agg(r.scope || ':' || r.name, jsonb_build_object(
      'left', case when r.wait is not null then 0 else greatest(0, least(
                r.concurrency - coalesce((running -> (r.scope || ':' || r.name))::integer, 0),
                r.rate - coalesce(used.jobs, 0))) end,
      'wait', coalesce(r.wait, case when used.jobs >= r.rate then extract(epoch from used.since + r.span - now) end),
      'span', r.span))
    from jsonb_to_recordset(ruled) r (scope text, name text, concurrency integer, rate integer, span interval, wait float8)
    left join lateral (
      select c.charged_at as since,
             (select z.total from charge z where z.scope = r.scope and z.name = r.name
              order by z.charged_at desc limit 1) - c.total + c.jobs as jobs
      from charge c
      where r.rate is not null and c.scope = r.scope and c.name = r.name and c.charged_at > now - r.span
      order by c.charged_at limit 1
    ) used on true);
end $$;

create or replace function governs(allowed jsonb, task text, group_name text) returns boolean language sql immutable as $$
  select allowed ? ('task:' || task) or allowed ? ('group:' || group_name)
$$;

-- Cuts the quotas of limited picks to their allowances, and to "room" in all. "job_order" numbers the
-- picks job by job. Granting in that order shares a limit by turns and by age, like everything else.
create or replace function share_limits(
  allowed jsonb, tasks text[], groups text[], inout quotas integer[], job_order integer[], room integer)
language plpgsql as $$
declare
  names text[] := array(select jsonb_object_keys(allowed));
  remaining integer[] := array(select (allowed -> n -> 'left')::integer from unnest(names) n);
  task_limit integer[];
  group_limit integer[];
  i integer;
begin
  for i in 1 .. cardinality(tasks) loop
    task_limit[i] := array_position(names, 'task:' || tasks[i]);
    group_limit[i] := array_position(names, 'group:' || groups[i]);
    quotas[i] := case when coalesce(task_limit[i], group_limit[i]) is null then quotas[i] else 0 end;
  end loop;
  foreach i in array job_order loop
    exit when room = 0;
    continue when coalesce(least(remaining[task_limit[i]], remaining[group_limit[i]]), 0) = 0;
    quotas[i] := quotas[i] + 1;
    room := room - 1;
    if task_limit[i] is not null then
      remaining[task_limit[i]] := remaining[task_limit[i]] - 1;
    end if;
    if group_limit[i] is not null then
      remaining[group_limit[i]] := remaining[group_limit[i]] - 1;
    end if;
  end loop;
end $$;

-- Records a lease's jobs against the rate limits among "allowed".
create or replace function charge_lease(lease_id bigint, allowed jsonb) returns void language plpgsql as $$
begin
  insert into charge (scope, name, charged_at, jobs, total, expires_at)
  select c.scope, c.name, greatest(clock_timestamp(), last.charged_at + interval '1 microsecond'),
         c.jobs, coalesce(last.total, 0) + c.jobs, clock_timestamp() + c.span
  from (
    select n.scope, n.name, count(*) as jobs, (allowed -> (n.scope || ':' || n.name) ->> 'span')::interval as span
    from job j, lateral (values ('task', j.task), ('group', j.group_name)) n (scope, name)
    where j.id = any ((select l.job_ids from lease l where l.id = lease_id)::bigint[])
    group by 1, 2
  ) c
  left join lateral (select z.total, z.charged_at from charge z where z.scope = c.scope and z.name = c.name
                     order by z.charged_at desc limit 1) last on true
  where c.span is not null;
end $$;

create or replace function set_limit(of_scope text, of_name text, concurrency integer, rate integer, per interval)
returns void language plpgsql security definer set search_path from current as $$
begin
  if concurrency is null and rate is null then
    delete from limit_rule r where r.scope = of_scope and r.name = of_name;
  else
    insert into limit_rule (scope, name, concurrency, rate, per) values (of_scope, of_name, concurrency, rate, per)
    on conflict (scope, name) do update set concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per;
  end if;
  perform notify('control');
end $$;
call pin_plans('set_limit');

create or replace function set_paused(task text, paused boolean)
returns void language plpgsql security definer set search_path from current as $$
begin
  if paused then
    insert into hold (scope, name, until) values ('task', task, 'infinity') on conflict do nothing;
  else
    delete from hold h where h.scope = 'task' and h.name = task;
  end if;
  perform notify('control');
end $$;
call pin_plans('set_paused');
