-- What happens while a job runs: crash counts, cancellation, Complete and steps.

-- What a job's crashes in a row mean. A crash counts against every job that the worker had claimed,
-- until the job is a suspect. From then on only a crash while it runs counts; see count_crash.
create or replace function crash_record(crashes integer) returns text language sql immutable as $$
  select case when crashes >= 7 then 'guilty'
              when crashes = 6 then 'last_chance'
              when crashes >= 3 then 'suspect'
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
create or replace function complete(
  job_id bigint, lease_id bigint, job_result json, idle_ms integer, then_tasks text[], then_payloads json[], then_options jsonb[])
returns boolean language plpgsql security definer set search_path from current as $$
declare
  idle interval := current_setting('idle_in_transaction_session_timeout');
begin
  update job j set verdict = 'succeeded', result = job_result
  where j.id = job_id and j.lease = lease_id and j.verdict is null;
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
call pin_plans('complete');

create or replace function stored_steps(of_job bigint) returns table (name text, result json)
language sql stable security definer set search_path from current as $$
  select s.name, s.result from step s where s.job_id = of_job
$$;
call pin_plans('stored_steps');

-- The lock on the lease keeps a rescue from overtaking the write.
create or replace function store_step(of_job bigint, lease_id bigint, step_name text, step_result json)
returns boolean language plpgsql security definer set search_path from current as $$
begin
  perform from lease l where l.id = lease_id and not l.revoked for key share;
  if not found or not exists (select from job j where j.id = of_job and j.lease = lease_id) then
    return false;
  end if;
  insert into step (job_id, name, result) values (of_job, step_name, step_result) on conflict do nothing;
  return true;
end $$;
call pin_plans('store_step');
