-- Canceling, deleting and retrying jobs.

-- Keeps jobs as they are until the commit, so that a caller can check them and then change them.
create or replace function lock_jobs(ids bigint[])
returns void language plpgsql security definer set search_path from current as $$
begin
  perform from job j where j.id = any (ids) order by j.id for update;
end $$;
call pin_plans('lock_jobs');

-- Locks the keys of those jobs that a retry could revive. It comes before lock_jobs.
create or replace function lock_keys_of(ids bigint[])
returns void language plpgsql security definer set search_path from current as $$
declare
  keys text[];
  key_tasks text[];
begin
  with added as (
    insert into job_key as k (key, task, job_ids)
    select j.key, j.task, array[max(j.id)] from job j
    where j.id = any (ids) and j.key is not null and j.state::text in ('dead', 'canceled')
    group by 1, 2 order by 1, 2
    on conflict (key, task) do update set job_ids = k.job_ids where false -- only locks
    returning k.key, k.task
  )
  select array_agg(a.key), array_agg(a.task) into keys, key_tasks from added a;
  perform add_markers(false, keys => keys, key_tasks => key_tasks); -- removes those that stay unused
end $$;
call pin_plans('lock_keys_of');

-- A claimed job gets a verdict, and keeps its lane and key until its handler has returned.
create or replace function cancel_jobs(ids bigint[])
returns integer language plpgsql security definer set search_path from current as $$
declare
  canceled integer;
  any_claimed boolean;
  ended bigint[];
  lanes text[];
  keys text[];
  key_tasks text[];
begin
  with changed as (
    update job j
    set verdict = case when j.lease is not null then 'canceled' end,
        state = case when j.lease is null then 'canceled' else j.state end,
        due_at = case when j.lease is null then 'infinity' else j.due_at end,
        finished_at = case when j.lease is null then clock_timestamp() end,
        lane_place = case when j.lease is not null then j.lane_place end
    where j.id = any (ids) and j.finished_at is null and j.verdict is null
    returning j.id, j.lease is null as ends, j.lane, j.key, j.task
  )
  select count(*), bool_or(not c.ends), array_agg(c.id) filter (where c.ends),
         array_agg(c.lane) filter (where c.ends and c.lane is not null),
         array_agg(c.key) filter (where c.ends and c.key is not null),
         array_agg(c.task) filter (where c.ends and c.key is not null)
  into canceled, any_claimed, ended, lanes, keys, key_tasks from changed c;
  perform clean_up_after(true, ended, null, lanes, keys, key_tasks);
  if any_claimed then
    perform notify('control');
  end if;
  return canceled;
end $$;
call pin_plans('cancel_jobs');

-- Returns whether the job was canceled, or null if there is none.
create or replace function cancel_job(job_id bigint)
returns boolean language plpgsql security definer set search_path from current as $$
begin
  if cancel_jobs(array[job_id]) > 0 then
    return true;
  end if;
  return (select false from jobs j where j.id = job_id);
end $$;
call pin_plans('cancel_job');

create or replace function cancel_key(task text, key text)
returns integer language sql security definer set search_path from current as $$
  select cancel_jobs(jobs_of_key(key, task))
$$;
call pin_plans('cancel_key');

-- Passes over jobs that still block another. A claimed job vanishes from view now, and goes when it is released.
create or replace function delete_jobs(ids bigint[])
returns integer language plpgsql security definer set search_path from current as $$
declare
  hidden integer;
  deleted bigint[];
  lanes text[];
  keys text[];
  key_tasks text[];
begin
  perform lock_jobs(ids);
  ids := array(select j.id from job j where j.id = any (ids) and j.verdict is distinct from 'deleted'
               and (coalesce(j.verdict, j.state::text) = 'succeeded' or not blocks_a_job(j.id)));
  update job j set verdict = 'deleted' where j.id = any (ids) and j.lease is not null;
  get diagnostics hidden = row_count;
  if hidden > 0 then
    perform notify('control');
  end if;
  with gone as (delete from job j where j.id = any (ids) and j.lease is null returning j.id, j.lane, j.key, j.task)
  select array_agg(g.id), array_agg(g.lane) filter (where g.lane is not null),
         array_agg(g.key) filter (where g.key is not null), array_agg(g.task) filter (where g.key is not null)
  into deleted, lanes, keys, key_tasks from gone g;
  -- There may be millions. Those that are left do no harm, and go with their parents.
  delete from edge e where e.ctid = any (array(select l.ctid from edge l where l.child = any (deleted) limit 20000));
  perform clean_up_after(true, deleted, deleted, lanes, keys, key_tasks);
  return cardinality(ids);
end $$;
call pin_plans('delete_jobs');

-- Removes the waiting job with this key, and returns its id. A running job finishes its attempt
-- and gets no other. A job that others wait for is canceled instead.
create or replace function remove_by_key(job_key text, identifier text default null)
returns bigint language plpgsql security definer set search_path from current as $$
declare
  ids bigint[] := array(
    select j.id from job j
    where j.id = any (jobs_of_key(job_key, identifier)) and j.finished_at is null and j.verdict is null
    order by j.id for update);
  waiting bigint[] := array(select j.id from job j where j.id = any (ids) and j.lease is null);
begin
  update job j set removed = true where j.id = any (ids) and j.lease is not null;
  if delete_jobs(waiting) < cardinality(waiting) then
    perform cancel_jobs(waiting);
  end if;
  return ids[cardinality(ids)];
end $$;
call pin_plans('remove_by_key');

-- These are two functions, because code written for graphile-worker looks up remove_job(text). An
-- argument's collation would pass to all that they call, and clash with that of the tables.
create or replace function remove_job(job_key text, out id bigint)
language sql security definer set search_path from current as $$
  select remove_by_key(job_key collate "default")
$$;

create or replace function remove_job(job_key text, identifier text, out id bigint)
language sql security definer set search_path from current as $$
  select remove_by_key(job_key collate "default", identifier collate "default")
$$;

-- Runs dead, canceled and backing-off jobs now, with fresh attempts. A finished job rejoins its
-- lane at the back, and is passed over if its key or its work has gone to another job.
create or replace function retry_jobs(ids bigint[])
returns integer language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  revived bigint[];
  tids tid[];
  lanes text[];
  turns turn[];
begin
  perform lock_keys_of(ids);
  -- A key that has no unfinished job goes to the newest of those that are retried.
  with newest as (
    select max(j.id) as id, j.key, j.task from job j
    where j.id = any (ids) and j.key is not null and j.state::text in ('dead', 'canceled')
      and (j.replaced_by is null or blocks_a_job(j.id))
    group by j.key, j.task
  ), taken as (
    insert into job_key as k (key, task, job_ids) select n.key, n.task, array[n.id] from newest n order by 1, 2
    on conflict (key, task) do update set job_ids = excluded.job_ids where not exists (
      select from job j where j.id = any (k.job_ids) and (j.finished_at is null or j.lease is not null) offset 0)
    returning k.job_ids[1] as id
  )
  select array_agg(t.id) into revived from taken t;

  tids := array(
    select j.ctid from job j
    where j.id = any (ids) and case j.state::text
      when 'scheduled' then j.attempts > 0
      when 'ready' then false when 'blocked' then false when 'succeeded' then false
      else j.key is null or j.id in (select unnest(revived)) end
    order by j.id for no key update);
  with changed as (
    update job j
    set state = case when t.waits then 'blocked' else waiting_state(now, j.lane, j.lane_place, now) end,
        lane_place = case when j.lane is not null and not t.waits then coalesce(j.lane_place, nextval('job_id')) end,
        run_at = now, due_at = now, attempts = 0, crashes = 0, finished_at = null, replaced_by = null
    from (select u.tid, (select true from job c, lateral (select from edge e where e.child = c.id limit 1) e
                         where c.ctid = u.tid) is not null as waits
          from unnest(tids) u (tid) offset 0) t
    where j.ctid = t.tid
    returning j.lane, turn_for(j) as turn
  )
  select array_agg(c.lane) filter (where c.lane is not null), array_agg(c.turn) filter (where c.turn is distinct from null)
  into lanes, turns from changed c;
  perform add_turns(turns);
  perform add_markers(cardinality(tids) > 0, lanes);
  return cardinality(tids);
end $$;
call pin_plans('retry_jobs');
