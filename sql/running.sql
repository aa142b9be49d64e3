-- What happens while a job runs: crash counts, cancellation, Complete, steps, and the keys for Then.

-- What a job's crashes in a row mean. A crash counts against every job that the worker had claimed,
-- until the job is a suspect. From then on only a crash while it runs counts; see count_crash.
create or replace function crash_record(crashes integer) returns text language sql immutable as $$
  select case when crashes >= 7 then 'guilty'
              when crashes = 6 then 'last_chance'
              when crashes = 5 then 'prime_suspect'
              when crashes = 4 then 'likely_suspect'
              when crashes = 3 then 'suspect'
              when crashes > 0 then 'crashed' end
$$;

create or replace function is_suspect(crashes integer) returns boolean language sql immutable as $$
  select coalesce(crash_record(crashes) <> 'crashed', false)
$$;

-- Counts a crash against a suspect before it runs, since nobody can afterwards. Releasing the job
-- in any other way takes that back. Returns false if the job is locked or lost.
create or replace function count_crash(job_id bigint, lease_id bigint)
returns boolean language plpgsql security definer set search_path from current as $$
begin
  update job j set crashes = j.crashes + 1
  where j.ctid = (select h.ctid from job h where h.id = job_id and h.lease = lease_id for no key update skip locked);
  return found;
end $$;
call pin_plans('count_crash');

-- Which of these running jobs were canceled or deleted.
create or replace function canceled_among(ids bigint[])
returns bigint[] language sql stable security definer set search_path from current as $$
  select array(select j.id from job j where j.id = any (ids) and j.verdict in ('canceled', 'deleted'))
$$;
call pin_plans('canceled_among');

-- Runs in the handler's transaction. The timeout keeps a frozen client from holding the job for ever.
--
-- It first looks where the claim left the row. Under SERIALIZABLE, reading the index would conflict
-- with every transaction that enqueues meanwhile.
create or replace function complete_job(
  job_id bigint, lease_id bigint, address tid, job_result json, idle_ms integer,
  then_tasks text[], then_payloads json[], then_options jsonb[])
returns boolean language plpgsql security definer set search_path from current
set plan_cache_mode = force_generic_plan set enable_seqscan = off set jit = off as $$
declare
  idle interval := current_setting('idle_in_transaction_session_timeout');
begin
  update job j set verdict = 'succeeded', result = job_result
  where j.ctid = address and j.id + 0 = job_id and j.lease = lease_id and j.verdict is null;
  if not found then
    update job j set verdict = 'succeeded', result = job_result
    where j.id = job_id and j.lease = lease_id and j.verdict is null;
  end if;
  if not found then
    return false;
  end if;
  if idle = '0' or idle > idle_ms * interval '1 millisecond' then
    perform set_config('idle_in_transaction_session_timeout', idle_ms::text, true);
  end if;
  if cardinality(then_tasks) > 0 then
    perform enqueue(then_tasks, then_payloads, then_options);
  end if;
  return true;
end $$;

-- Which of a lease's jobs have steps, or null if the lease is gone.
create or replace function jobs_with_steps(lease_id bigint)
returns bigint[] language plpgsql stable security definer set search_path from current as $$
begin
  return (select array(select u.id from unnest(l.job_ids) u (id), lateral (select from step s where s.job_id = u.id limit 1) s)
          from lease l where l.id = lease_id);
end $$;
call pin_plans('jobs_with_steps');

-- A job with no steps gives one row of nulls, and a job that no longer has this lease gives none.
create or replace function read_steps(of_job bigint, lease_id bigint) returns table (name text, result json)
language plpgsql stable security definer set search_path from current as $$
begin
  return query
  select s.name::text, s.result from job j left join step s on s.job_id = of_job where j.id = of_job and j.lease = lease_id;
end $$;
call pin_plans('read_steps');

-- Stores steps, and returns the numbers of those that it stored, from 1. It passes over one whose job
-- no longer has its lease, or whose name has a result. Locking the leases keeps a rescue from
-- overtaking the write.
create or replace function store_steps(ids bigint[], leases bigint[], names text[], results json[])
returns bigint[] language plpgsql security definer set search_path from current as $$
declare
  live bigint[] := array(select l.id from lease l where l.id = any (leases) and not l.revoked order by l.id for key share);
  stored bigint[];
begin
  with wanted as (
    select distinct on (1, 2) u.id, u.name collate "C", u.result, u.n
    from (select unnest(ids), unnest(leases), unnest(names), unnest(results), generate_series(1, cardinality(ids)))
         u (id, lease, name, result, n),
         lateral (select from job j where j.id = u.id and j.lease = u.lease offset 0) j
    where u.lease = any (live)
    order by 1, 2, u.n
  ), added as (
    insert into step (job_id, name, result) select w.id, w.name, w.result from wanted w
    on conflict do nothing
    returning job_id, name::text
  )
  select array_agg(w.n) into stored from wanted w where ((w.id, w.name) in (table added)) is true;
  return stored;
end $$;
call pin_plans('store_steps');

-- For each key, the id of the transaction that holds it: 0 for none, and -1 for one that has yet to
-- commit the key's row. Only an insert can find that one, so this tries an insert and takes it back.
create or replace function key_holders(keys text[], tasks text[])
returns bigint[] language plpgsql security definer set search_path from current set lock_timeout = '1ms' as $$
declare
  holders bigint[] := array_fill(0, array[cardinality(keys)]);
begin
  for i in 1 .. cardinality(keys) loop
    begin
      insert into job_key as k (key, task, job_ids) values (keys[i], tasks[i], '{}')
      on conflict (key, task) do update set job_ids = k.job_ids where false; -- only locks
      raise no_data_found;
    exception
      when no_data_found then null;
      when lock_not_available then
        holders[i] := coalesce((select k.xmax::text::bigint from job_key k where k.key = keys[i] and k.task = tasks[i]), -1);
    end;
  end loop;
  return holders;
end $$;
call pin_plans('key_holders');

-- Waits in line for keys, before the transaction has locked anything else. With several, it holds some
-- while it waits, so it gives up before an application could be chosen as a deadlock's victim.
create or replace function await_keys(keys text[], tasks text[])
returns void language plpgsql security definer set search_path from current set lock_timeout = '3s' as $$
begin
  for i in 1 .. cardinality(keys) loop
    if i = 2 then
      set local lock_timeout = '400ms';
    end if;
    perform from job_key k where k.key = keys[i] and k.task = tasks[i] for no key update;
  end loop;
end $$;
call pin_plans('await_keys');
