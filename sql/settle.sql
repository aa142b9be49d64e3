-- Storing outcomes.

-- Decides what becomes of a claimed job. This is the only place that does.
--
-- The outcome is what happened to the run: succeeded, failed, failed_permanently, snoozed,
-- group_snoozed, returned (it never started), interrupted (its worker ended it) or crashed.
-- The answer is succeeded, dead, canceled or deleted, or else the outcome: the job then runs again.
create or replace function job_ending(outcome text, verdict text, removed boolean, last_attempt boolean, crashes integer)
returns text language sql immutable as $$
  select case when verdict is not null then verdict
              when outcome = 'failed_permanently' then 'dead'
              when outcome = 'failed' and (removed or last_attempt) then 'dead'
              when outcome = 'crashed' and crash_record(crashes) = 'guilty' then 'dead'
              when removed and outcome <> 'succeeded' then 'canceled'
              else outcome end
$$;

-- Adds an error to the last ten.
create or replace function with_error(errors jsonb, attempt integer, error text) returns jsonb language sql as $$
  select case when jsonb_array_length(errors) >= 10 then errors - 0 else coalesce(errors, '[]') end
         || jsonb_build_object('attempt', attempt, 'at', clock_timestamp(), 'error', error)
$$;

-- Takes jobs off their leases, as job_ending says. A job with no outcome has succeeded and isn't kept.
-- One that succeeds with a result and no "keep" stays for an hour, so that someone can read it.
-- A job that runs again does so after its delay or, with none, from the place that it had.
--
-- "pending" are the jobs that were locked. It and the other lists number the outcomes from 1, since
-- a stale run and the current one may share an id. "tasks" and "groups" are those of the released jobs,
-- and beside them "unstarted" has the lease of each that was returned.
create or replace function release_jobs(
  ids bigint[], leases bigint[], outcomes text[], delays interval[] default null, keeps interval[] default null,
  attempt_limits integer[] default null, messages text[] default null, results json[] default null,
  out pending bigint[], out succeeded bigint[], out failed bigint[], out dead bigint[], out marked boolean,
  out tasks text[], out groups text[], out unstarted bigint[])
language plpgsql as $$
declare
  requeued text[];
  turns turn[];
  now timestamptz := clock_timestamp();
  released bigint[];
  deleted bigint[];
  lanes text[];
  keys text[];
  key_tasks text[];
  keyed_again bigint[];
  snoozed record;
begin
  with locked as (
    select u.*, j.*, k.kept_for, e.ending, e.ending in ('succeeded', 'dead', 'canceled', 'deleted') as ends,
           e.ending = 'deleted' or (e.ending = 'succeeded' and k.kept_for is null) as goes
    from unnest(ids, leases, outcomes, delays, keeps, attempt_limits, messages, results)
         with ordinality u (id, lease, outcome, delay, keep, attempt_limit, message, result, n),
    lateral (select j.ctid as tid, j.verdict, j.removed, j.crashes, j.attempts, j.max_attempts, j.task, j.group_name, j.lane, j.key,
                    j.result is not null as has_result
             from job j where j.id = u.id and j.lease = u.lease for update skip locked) j,
    lateral (select coalesce(nullif(u.keep, '0'), case when u.result is not null or j.has_result then interval '1 hour' end)) k (kept_for),
    lateral (select job_ending(coalesce(u.outcome, 'succeeded'), j.verdict, j.removed,
                               j.attempts + 1 >= coalesce(j.max_attempts, u.attempt_limit), j.crashes) offset 0) e (ending)
  ), dropped as (
    delete from job j using locked l where j.ctid = l.tid and l.goes
    returning l.*, null::turn as turn
  ), changed as (
    update job j
    set lease = null, verdict = null, removed = null,
        state = case when l.ends then l.ending::job_state when l.delay > '0' then 'scheduled' else 'ready' end,
        due_at = case when l.ending = 'succeeded' then now + l.kept_for
                      when l.ends then 'infinity'
                      when l.delay is not null then now + l.delay
                      else j.due_at end,
        run_at = case when not l.ends and l.delay is not null then now + l.delay else j.run_at end,
        finished_at = case when l.ends then now end,
        lane_place = case when not l.ends then j.lane_place end,
        attempts = j.attempts + (coalesce(l.outcome, 'succeeded') in ('succeeded', 'failed', 'failed_permanently')
                                 or l.ending = 'succeeded')::integer,
        crashes = case l.outcome when 'crashed' then j.crashes + (not is_suspect(j.crashes))::integer
                                 when 'interrupted' then j.crashes - is_suspect(j.crashes - 1)::integer
                                 when 'returned' then j.crashes
                                 else 0 end,
        result = case when l.ending = 'succeeded' then coalesce(l.result, j.result) end,
        errors = case when l.ending in ('failed', 'dead') then with_error(j.errors, j.attempts + 1, coalesce(l.message,
                   format('the worker crashed %s times in a row with this job, the last time running nothing else', j.crashes)))
                 else j.errors end
    from locked l where j.ctid = l.tid and not l.goes
    returning l.*, turn_for(j)
  )
  select array_agg(r.id), array_agg(r.id) filter (where r.goes), array_agg(r.n) filter (where r.ending = 'succeeded'),
         array_agg(r.n) filter (where r.ending = 'failed'), array_agg(r.n) filter (where r.ending = 'dead'),
         array_agg(r.lane) filter (where r.ends and r.lane is not null),
         array_agg(r.key) filter (where r.ends and r.key is not null),
         array_agg(r.task) filter (where r.ends and r.key is not null), array_agg(r.task) filter (where not r.ends),
         array_agg(r.id) filter (where not r.ends and r.key is not null), array_agg(r.turn) filter (where r.turn is distinct from null),
         array_agg(r.task), array_agg(r.group_name), array_agg(case when r.outcome = 'returned' then r.lease end)
  into released, deleted, succeeded, failed, dead, lanes, keys, key_tasks, requeued, keyed_again, turns, tasks, groups, unstarted
  from (select * from dropped union all select * from changed) r;

  if cardinality(released) is distinct from cardinality(ids) then
    select array_agg(u.n) into pending
    from unnest(ids, leases) with ordinality u (id, lease, n),
         lateral (select from job j where j.id = u.id and j.lease = u.lease offset 0) j;
  end if;
  if keyed_again is not null then
    perform supersede_all(keyed_again); -- before anyone can claim them again
  end if;
  perform announce(requeued, turns);
  if 'group_snoozed' = any (outcomes) then
    for snoozed in
      select j.group_name, now + max(u.delay) as until
      from unnest(ids, outcomes, delays) u (id, outcome, delay),
           lateral (select j.group_name from job j where j.id = u.id and j.group_name <> '' offset 0) j
      where u.outcome = 'group_snoozed' and (u.id in (select unnest(released))) is true
      group by j.group_name
    loop
      insert into hold (scope, name, until) values ('group', snoozed.group_name, snoozed.until) on conflict do nothing;
      perform postpone_turns(snoozed.group_name, snoozed.until);
    end loop;
    perform notify('control');
  end if;
  marked := clean_up_after(false, released, deleted, lanes, keys, key_tasks);
end $$;

-- Does what release_jobs does for jobs that succeeded and aren't kept, several times as fast. It leaves
-- to release_jobs any that has a verdict, or that someone has locked since its claim: the claim's own
-- lock shows as an xmax equal to xmin. The timeout covers a lock that is taken at the last instant.
--
-- It looks where the claims left the rows, which halves the cost of settling and makes a drain a
-- tenth faster. An address is only a hint: the id and the lease must match too.
create or replace function delete_succeeded(
  ids bigint[], leases bigint[], addresses tid[], counted boolean,
  out deleted integer, out marked boolean, out tasks text[], out groups text[])
language plpgsql set lock_timeout = '10ms' as $$
declare
  gone_ids bigint[] := ids;
  lanes text[];
  keys text[];
  key_tasks text[];
begin
  -- RETURNING reads each row again, which doubles the cost, so jobs that have nothing to report go first.
  delete from job j
  where j.ctid = any (addresses) and j.verdict is null and (j.xmax = j.xmin or j.xmax = 0)
    and not counted and j.lane is null and j.key is null and ((j.id, j.lease) in (select unnest(ids), unnest(leases))) is true;
  get diagnostics deleted = row_count;
  if deleted < cardinality(ids) then
    with gone as (
      delete from job j
      where j.ctid = any (addresses) and j.verdict is null and (j.xmax = j.xmin or j.xmax = 0)
        and ((j.id, j.lease) in (select unnest(ids), unnest(leases))) is true
      returning j.lane, j.key, j.task, j.group_name
    )
    select deleted + count(*), array_agg(g.lane) filter (where g.lane is not null),
           array_agg(g.key) filter (where g.key is not null), array_agg(g.task) filter (where g.key is not null),
           array_agg(g.task) filter (where counted), array_agg(g.group_name) filter (where counted)
    into deleted, lanes, keys, key_tasks, tasks, groups from gone g;
  end if;
  if deleted < cardinality(ids) then
    select array_agg(u.id) into gone_ids from unnest(ids) u (id) where not exists (select from job j where j.id = u.id offset 0);
  end if;
  marked := clean_up_after(false, gone_ids, gone_ids, lanes, keys, key_tasks);
end $$;

-- Enqueues those of the jobs whose owner is among "chosen". A key may be locked by an
-- application, for which a worker must not wait: it gets lock_not_available and comes back.
create or replace function enqueue_owned(chosen bigint[], owners bigint[], tasks text[], payloads json[], options jsonb[])
returns void language plpgsql set lock_timeout = '10ms' as $$
begin
  perform enqueue(array_agg(u.task), array_agg(u.payload), case when count(u.o) > 0 then array_agg(u.o) end)
  from unnest(owners, tasks, payloads, options) u (owner, task, payload, o)
  where (u.owner in (select unnest(chosen))) is true
  having count(*) > 0;
end $$;

-- Stores a worker's outcomes, which are as for release_jobs: plain successes come last, and have
-- only an id, a lease and an address. Each of the "then" jobs is enqueued if the outcome with its owner's number
-- succeeds. "closing" are the leases that this empties. "task_names" and "group_names" are those of the jobs.
-- "woken" is as for woken_task, and "marked" says that there may be upkeep to do.
create or replace function settle_jobs(
  ids bigint[], leases bigint[], outcomes text[], delays interval[], keeps interval[], attempt_limits integer[],
  messages text[], results json[], addresses tid[],
  then_owners bigint[], then_tasks text[], then_payloads json[], then_options jsonb[], closing bigint[],
  task_names text[], group_names text[],
  out pending bigint[], out failed bigint[], out dead bigint[], out woken text, out marked boolean)
language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  described integer := coalesce(cardinality(outcomes), 0);
  counted boolean := exists (select from limit_rule) and is_counted(task_names, group_names);
  tasks text[];
  groups text[];
  plain record;
  released record;
begin
  marked := false;
  if cardinality(ids) > described then
    plain := delete_succeeded(ids[described + 1:], leases[described + 1:], addresses, counted);
    marked := plain.marked;
    tasks := plain.tasks;
    groups := plain.groups;
    if plain.deleted = cardinality(ids) - described then
      ids := ids[:described];
      leases := leases[:described];
    end if;
  end if;

  if cardinality(ids) > 0 then
    released := release_jobs(ids, leases, outcomes, delays, keeps, attempt_limits, messages, results);
    pending := released.pending;
    failed := released.failed;
    dead := released.dead;
    marked := marked or released.marked;
    tasks := tasks || released.tasks;
    groups := groups || released.groups;
    if cardinality(then_owners) > 0 then
      perform enqueue_owned(released.succeeded, then_owners, then_tasks, then_payloads, then_options);
      perform announce(then_tasks, null);
    end if;
  end if;

  if marked and advance(now) is null then
    perform wake_workers(null); -- another worker is advancing, and may not see these markers
  end if;
  if 'returned' = any (outcomes) then
    perform refund_charges(released.unstarted, released.tasks, released.groups);
  end if;
  if counted then
    perform end_usage(tasks, groups);
  end if;
  woken := woken_task();

  -- A failover may have lost earlier outcomes, and a lease that still has jobs must stay for rescue.
  -- One that is too young to have seen a failover is spared that lookup of each job.
  if cardinality(closing) > 0 then
    delete from lease l where l.id = any (array(
      select c.id from lease c
      where c.id = any (closing) and (c.id in (select leases[n] from unnest(pending) n)) is not true
        and (c.claimed_at between now - interval '250 milliseconds' and now
             or not exists (select from job j where j.id = any (c.job_ids) and j.lease = c.id offset 0))
      order by c.id for update));
  end if;
end $$;
call pin_plans('settle_jobs');
