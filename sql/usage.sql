-- What limits have left. For concurrency, "usage" counts each limited task's and group's running
-- jobs: claims add, releases subtract, and recount_usage checks. For rates, "charge" lists claims.

-- Locks the limits of these names until the commit, or of all names for null. Only workers take
-- these locks, and briefly, so it waits. It returns false if that takes too long.
create or replace function lock_limits(names text[]) returns boolean language plpgsql set lock_timeout = '250ms' as $$
begin
  perform pg_advisory_xact_lock(hashtext(current_schema()), hashtext('limit' || b.bucket))
  from (select hashtext(unnest(names)) & 31 union select generate_series(0, 31) where names is null order by 1) b (bucket);
  return true;
exception when lock_not_available or deadlock_detected then
  return false;
end $$;

-- A name has one live row, and a change replaces it by a later one. Reading from the end finds it at
-- once, even while an old snapshot keeps the earlier ones.
create or replace function usage_of(of_scope text, of_name text)
returns table (tid tid, running integer, changed_at timestamptz) language sql stable as $$
  select u.ctid, u.running, u.changed_at from usage u where u.scope = of_scope collate "default" and u.name = of_name
  order by u.changed_at desc limit 1
$$;

-- Adds to the counts of these names, whose limits the caller has locked.
create or replace function add_usage(scopes text[], names text[], jobs integer[]) returns void language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
begin
  with changed as materialized (
    select c.*, old.*
    from (select unnest(scopes), unnest(names), unnest(jobs)) c (scope, name, jobs)
    left join lateral usage_of(c.scope, c.name) old on true
    where c.jobs <> 0
  ), gone as (
    delete from usage u where u.ctid = any (array(select c.tid from changed c))
  )
  insert into usage (scope, name, changed_at, running)
  select c.scope, c.name, greatest(now, c.changed_at + interval '1 microsecond'), greatest(0, coalesce(c.running, 0) + c.jobs)
  from changed c;
end $$;

-- Whether any of these tasks and groups has its running jobs counted.
create or replace function is_counted(tasks text[], groups text[]) returns boolean language sql stable as $$
  select exists (
    select from (select 'task', unnest(tasks) union all select 'group', unnest(groups)) s (scope, name), usage_of(s.scope, s.name))
$$;

-- Takes jobs that have left their workers off the counts, and lets their groups' turns come.
-- If the limits stay locked, the next recount does that instead.
create or replace function end_usage(tasks text[], groups text[]) returns void language plpgsql as $$
declare
  ended record;
begin
  select array_agg(n.scope) as scopes, array_agg(n.name) as names, array_agg(-n.jobs) as jobs,
         array_agg(n.name) filter (where n.scope = 'group') as groups
  into ended
  from (
    select 'task', t collate "C", count(*)::integer from unnest(tasks) t group by 2
    union all
    select 'group', g collate "C", count(*)::integer from unnest(groups) g group by 2
  ) n (scope, name, jobs), usage_of(n.scope, n.name);
  if ended.names is not null and lock_limits(ended.names) then
    perform add_usage(ended.scopes, ended.names, ended.jobs);
    perform resume_turns(ended.groups);
  end if;
end $$;

-- Whether jobs may be running that no claim has counted: a rule is new, or a lease has an id that
-- new_lease_id didn't make.
create or replace function usage_is_stale() returns boolean language sql stable as $$
  select exists (select from limit_change) or exists (select from lease l where l.id < 1::bigint << 40)
$$;

-- Counts the running jobs, and corrects "usage" by the difference. Both are read on one snapshot, so
-- that needs no lock until it has found one. With "exact" it locks all limits first, and so sees
-- every claim that has got past them. It returns false if it didn't get its locks.
create or replace function recount_usage(exact boolean) returns boolean language plpgsql set lock_timeout = '250ms' as $$
declare
  lengths integer[] := pattern_lengths();
  drift record;
begin
  if not exists (select from usage) and not exists (select from limit_rule r where r.concurrency is not null) then
    return true;
  end if;
  perform pg_advisory_xact_lock(hashtext(current_schema()), hashtext('recount'));
  if exact and not lock_limits(null) then
    return false;
  end if;
  select array_agg(d.scope) as scopes, array_agg(d.name) as names, array_agg(d.jobs) as jobs,
         array_agg(d.name) filter (where d.scope = 'group' and d.jobs < 0) as freed
  into drift
  from (
    select c.scope, c.name, sum(c.jobs)::integer as jobs
    from (
      select r.scope, r.name, r.jobs
      from (
        select n.scope, n.name, count(*) as jobs
        from lease l,
             lateral (select j.task, j.group_name from job j where j.id = any (l.job_ids) and j.lease = l.id offset 0) j,
             lateral (values ('task', j.task), ('group', j.group_name)) n (scope, name)
        group by 1, 2
      ) r, matching_rule(r.scope, r.name, lengths) rule
      where rule.concurrency is not null
      union all
      select u.scope, u.name, -u.running from usage u where u.running > 0
    ) c
    group by 1, 2 having sum(c.jobs) <> 0
  ) d;
  if drift.names is not null then
    if not lock_limits(drift.names) then
      return false;
    end if;
    perform add_usage(drift.scopes, drift.names, drift.jobs);
    perform resume_turns(drift.freed);
  end if;
  if not exact then
    delete from usage u where u.ctid = any (array(
      select z.ctid from usage z where z.running = 0 and z.changed_at < now() - interval '1 second'
      limit 20000 for update skip locked));
  end if;
  return true;
exception when lock_not_available then
  return false;
end $$;

-- A little longer than asked, so that starts, which trail claims unevenly, keep the rate too.
create or replace function rate_window(per interval) returns interval language sql immutable as $$
  select per + least(per / 50, interval '50 milliseconds')
$$;

-- Records a claim against rate limits. Its time, which its lease shares, identifies the charge.
create or replace function add_charges(allowances allowance[], jobs integer[], claimed_at timestamptz)
returns void language plpgsql as $$
begin
  insert into charge (scope, name, charged_at, jobs, total, expires_at)
  select (c.a).scope, (c.a).name, greatest(claimed_at, last.charged_at + interval '1 microsecond'),
         c.jobs, coalesce(last.total, 0) + c.jobs, claimed_at + (c.a).span
  from (select unnest(allowances), unnest(jobs)) c (a, jobs)
  left join lateral (select z.total, z.charged_at from charge z where z.scope = (c.a).scope and z.name = (c.a).name
                     order by z.charged_at desc limit 1) last on true
  where c.jobs > 0 and (c.a).span is not null;
end $$;

-- Takes back the charges for jobs that never started, given as their leases, tasks and groups.
create or replace function refund_charges(leases bigint[], tasks text[], groups text[]) returns void language plpgsql as $$
declare
  refund record;
  refunds record;
begin
  select array_agg(r.scope) as scopes, array_agg(r.name) as names, array_agg(r.charged_at) as times, array_agg(r.jobs) as jobs
  into refunds
  from (
    select n.scope, n.name, (select l.claimed_at from lease l where l.id = u.lease) as charged_at, count(*) as jobs
    from unnest(leases, tasks, groups) u (lease, task, group_name),
         lateral (values ('task', u.task), ('group', u.group_name)) n (scope, name)
    group by u.lease, 1, 2
  ) r, lateral (select from charge c where c.scope = r.scope and c.name = r.name and c.charged_at = r.charged_at offset 0) c;
  if refunds.names is null or not lock_limits(refunds.names) then
    return;
  end if;
  for refund in select * from unnest(refunds.scopes, refunds.names, refunds.times, refunds.jobs) r (scope, name, charged_at, jobs) loop
    update charge c
    set total = c.total - refund.jobs, jobs = c.jobs - case when c.charged_at = refund.charged_at then refund.jobs else 0 end
    where c.scope = refund.scope and c.name = refund.name and c.charged_at >= refund.charged_at;
  end loop;
  perform resume_turns(refunds.names);
end $$;
