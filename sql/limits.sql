-- What limits and holds let a claim take.

-- Says what each of these tasks and groups may start, leaving out those with no limit or hold. Their
-- limits stay locked until the commit. If they can't be locked, "busy" says so and they may start nothing.
create or replace function read_allowances(tasks text[], groups text[], out allowances allowance[], out busy boolean)
language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
  lengths integer[];
  changes bigint;
  ruled record;
begin
  loop
    changes := pg_sequence_last_value('limit_change_id_seq');
    lengths := pattern_lengths();
    select array_agg(s.scope) as scopes, array_agg(s.name) as names, array_agg(r.concurrency) as concurrencies,
           array_agg(r.rate) as rates, array_agg(rate_window(r.per)) as spans, array_agg(h.until) as holds,
           array_agg(s.name) filter (where h.until is null) as to_lock, bool_or(r.concurrency is not null) as counted
    into ruled
    from (select 'task', unnest(tasks) collate "C" union select 'group', unnest(groups)) s (scope, name)
    left join lateral matching_rule(s.scope, s.name, lengths) r on true
    left join lateral (select h.until from hold h where h.scope = s.scope and h.name = s.name and h.until > now
                       order by h.until desc limit 1) h on true
    where r.name is not null or h.until is not null;
    if ruled.names is null then
      return;
    end if;
    busy := case when ruled.to_lock is null then false
                 when ruled.counted and usage_is_stale() then not recount_usage(true) end;
    if busy is null then
      busy := not lock_limits(ruled.to_lock);
      busy := busy or ruled.counted and usage_is_stale(); -- whoever had the locks may have counted nothing
    end if;
    exit when busy or changes is not distinct from pg_sequence_last_value('limit_change_id_seq');
  end loop;

  now := clock_timestamp();
  select array_agg((
    r.scope, r.name,
    case when r.held_until is not null or busy then 0 else r.concurrency - coalesce(u.running, 0) end,
    r.concurrency is not null, r.rate - coalesce(used.jobs, 0), r.span, used.since + r.span,
    case when r.held_until is not null then least(r.held_until, now + interval '1 day')
         when busy then now + interval '250 milliseconds' end)::allowance)
  into allowances
  from (select unnest(ruled.scopes), unnest(ruled.names), unnest(ruled.concurrencies), unnest(ruled.rates),
               unnest(ruled.spans), unnest(ruled.holds)) r (scope, name, concurrency, rate, span, held_until)
  left join lateral (select u.running from usage_of(r.scope, r.name) u where r.concurrency is not null offset 0) u on true
  left join lateral (
    select c.charged_at as since,
           (select z.total from charge z where z.scope = r.scope and z.name = r.name
            order by z.charged_at desc limit 1) - c.total + c.jobs as jobs
    from charge c
    where r.rate is not null and c.scope = r.scope and c.name = r.name and c.charged_at > now - r.span
    order by c.charged_at limit 1
  ) used on true;
end $$;

-- Cuts the quotas of limited picks to their allowances, and to "room" in all. "job_order" numbers the
-- picks job by job. Granting in that order shares a limit by turns and by age, like everything else.
-- It also returns, for each pick, the numbers of its task's and its group's allowances.
create or replace function share_limits(
  allowances allowance[], tasks text[], groups text[], inout quotas integer[], job_order integer[], room integer,
  out of_task integer[], out of_group integer[])
language plpgsql as $$
declare
  numbers jsonb;
  remaining integer[];
  i integer;
  t integer;
  g integer;
begin
  select jsonb_object_agg(a.scope || ':' || a.name, a.ordinality), array_agg(least(a.free_slots, a.free_starts))
  into numbers, remaining from unnest(allowances) with ordinality a;
  select array_agg(p.t), array_agg(p.g), array_agg(case when coalesce(p.t, p.g) is null then p.quota else 0 end)
  into of_task, of_group, quotas
  from (select (numbers -> ('task:' || unnest(tasks)))::integer, (numbers -> ('group:' || unnest(groups)))::integer,
               unnest(quotas)) p (t, g, quota);
  foreach i in array job_order loop
    exit when room = 0;
    t := of_task[i];
    g := of_group[i];
    continue when coalesce(least(remaining[t], remaining[g]), 0) <= 0;
    quotas[i] := quotas[i] + 1;
    room := room - 1;
    if t is not null then
      remaining[t] := remaining[t] - 1;
    end if;
    if g is not null then
      remaining[g] := remaining[g] - 1;
    end if;
  end loop;
end $$;

-- Counts and charges what each pick took. For each allowance that is now used up, it returns when to
-- try again: infinity if that takes the end of a job.
create or replace function spend_allowances(
  allowances allowance[], of_task integer[], of_group integer[], taken integer[], claimed_at timestamptz)
returns timestamptz[] language plpgsql as $$
declare
  jobs integer[] := array_fill(0, array[cardinality(allowances)]);
  spent record;
begin
  for i in 1 .. cardinality(taken) loop
    if of_task[i] is not null then
      jobs[of_task[i]] := jobs[of_task[i]] + taken[i];
    end if;
    if of_group[i] is not null then
      jobs[of_group[i]] := jobs[of_group[i]] + taken[i];
    end if;
  end loop;
  select array_agg((s.a).scope) as scopes, array_agg((s.a).name) as names,
         array_agg(case when (s.a).counted then s.jobs else 0 end) as counts,
         bool_or((s.a).counted and s.jobs > 0) as counted, bool_or((s.a).span is not null and s.jobs > 0) as charged,
         array_agg(case when (s.a).held_until is not null then (s.a).held_until
                        when s.jobs >= (s.a).free_starts then coalesce((s.a).refills_at, claimed_at + (s.a).span)
                        when s.jobs >= (s.a).free_slots then 'infinity' end) as retry_ats
  into spent from (select unnest(allowances), unnest(jobs)) s (a, jobs);
  if spent.counted then
    perform add_usage(spent.scopes, spent.names, spent.counts);
  end if;
  if spent.charged then
    perform add_charges(allowances, jobs, claimed_at);
  end if;
  return spent.retry_ats;
end $$;
