-- Adding jobs, from Go and from SQL.

-- The state of a job that waits for no parent.
create or replace function waiting_state(run_at timestamptz, lane text, lane_place bigint, now timestamptz)
returns job_state language sql immutable as $$
  select case when run_at > now then 'scheduled'::job_state
              when lane is not null and (lane_place <= 0) is not true then 'blocked'
              else 'ready' end
$$;

create or replace function requested_run_at(options jsonb, now timestamptz)
returns timestamptz language sql stable as $$
  select coalesce((options ->> 'at')::timestamptz, now + (options -> 'delay')::float8 * interval '1 second', now)
$$;

-- Reads enqueue's arguments as rows. "place" is the job's place in its lane. A job's options, each
-- optional, are: at, or delay in seconds; priority; max_attempts; meta; lane; group; tick; parents,
-- from id to edge kind; key, with mode (unique, debounce or throttle), for in seconds, and append;
-- and for imports, attempts and errors. match_keys adds "waits" where a replaced job has edges.
create or replace function requested_jobs(
  ids bigint[], places bigint[], tasks text[], payloads json[], options jsonb[], now timestamptz)
returns table (
  id bigint, place bigint, task text, payload json, run_at timestamptz, priority integer,
  max_attempts integer, meta jsonb, lane text, group_name text, key text, tick timestamptz,
  attempts integer, errors jsonb, waits boolean, parents integer)
language sql stable as $$
  select u.id, u.place, u.task::label::text, u.payload, requested_run_at(u.o, now),
         coalesce((u.o -> 'priority')::integer, 0), (u.o -> 'max_attempts')::integer, u.o -> 'meta',
         (u.o ->> 'lane')::label::text, coalesce((u.o ->> 'group')::label::text, ''), u.o ->> 'key',
         (u.o ->> 'tick')::timestamptz, coalesce((u.o -> 'attempts')::integer, 0), u.o -> 'errors',
         coalesce(u.o ? 'waits' or (u.o -> 'parents') - u.id::text <> '{}', false),
         case when u.o ? 'parents' then
           (select nullif(count(*), 0)::integer from jsonb_each_text(u.o -> 'parents') p
            where p.value like 'after%' and p.key <> u.id::text)
         end
  from (select unnest(ids), unnest(places), unnest(tasks), unnest(payloads), unnest(options))
       u (id, place, task, payload, o)
  where u.task is not null
  offset 0
$$;

-- Does what enqueue does for the commonest call, one job with no options. With 32 clients, that
-- makes a quarter more enqueues a second.
create or replace function enqueue_one(task text, payload json) returns bigint
language plpgsql security definer set search_path from current set plan_cache_mode = force_generic_plan as $$
declare
  now timestamptz := clock_timestamp();
  added bigint;
begin
  insert into job (id, due_at, created_at, state, size, rings, task, payload)
  values (nextval('job_id'), now, now, 'ready', octet_length(payload::text), true, task::label, payload)
  returning id into added;
  return added;
end $$;

-- The way in: Go's Enqueue, add_job, Then and schedules all come here. "options" is null when
-- no job has any, and "existing" when no job has a key. A bad parent is an error, unless a job has
-- the option no_raise: then nothing is stored, and "ids" holds only that parent's id, negated.
create or replace function enqueue(
  tasks text[], payloads json[], options jsonb[], out ids bigint[], out existing boolean[])
language plpgsql security definer set search_path from current set plan_cache_mode = force_generic_plan as $$
declare
  now timestamptz := clock_timestamp();
  places bigint[];
  replacing text[];
  keyed boolean;
  has_parents boolean;
  lanes text[];
  parents bigint[];
  bad_parent bigint;
  first_new integer;
  several_tasks boolean;
  turns turn[];
begin
  if options is not null then
    perform pg_current_xact_id(); -- before any place in a lane, as move_lane_cursors needs
  end if;
  select array_agg(nextval('job_id')), bool_or(u.o ? 'key'), bool_or(u.o ? 'parents') into places, keyed, has_parents
  from (select unnest(options), unnest(tasks)) u (o);
  if has_parents then
    bad_parent := check_parents(places, options);
    if bad_parent is not null then
      ids := array[-bad_parent];
      return;
    end if;
  end if;
  ids := places;
  if keyed and current_setting('transaction_isolation') = 'read committed' then
    select * into ids, places, tasks, payloads, options, existing, replacing
    from match_keys(ids, places, tasks, payloads, options, now, true);
  elsif keyed then
    -- A worker may have touched a job or a key since the caller's snapshot. A successor needs no
    -- lock on the job, and a key that was removed is simply made again.
    for try in 1 .. 4 loop
      begin
        select * into ids, places, tasks, payloads, options, existing, replacing
        from match_keys(ids, places, tasks, payloads, options, now, try = 1);
        exit;
      exception when serialization_failure then
        if try = 4 then
          raise;
        end if;
      end;
    end loop;
  end if;
  if cardinality(array_remove(replacing, null)) > 0 then
    perform replace_jobs(ids, places, replacing, payloads, options, now);
  end if;

  -- One row is enough to wake its task's workers. For several tasks, a marker wakes all.
  first_new := coalesce(array_position(existing, false), 1);
  several_tasks := tasks[first_new] <> any (tasks);
  with added as (
    insert into job as j (id, due_at, run_at, created_at, state, priority, size, rings, task, group_name, payload,
                     lane, lane_place, key, max_attempts, meta, tick, parents, attempts, errors)
    select r.id, greatest(r.run_at, now), case when options is not null then r.run_at end, now,
           case when r.waits then 'blocked' else waiting_state(r.run_at, r.lane, null, now) end,
           r.priority, octet_length(r.payload::text), r.id = (select ids[first_new]), r.task, r.group_name, r.payload,
           r.lane, case when r.lane is not null and not r.waits and r.run_at <= now then r.place end,
           r.key, r.max_attempts, r.meta, r.tick, r.parents, r.attempts, r.errors
    from requested_jobs(ids, places, tasks, payloads, options, now) r
    returning turn_for(j) as turn
  )
  select array_agg(c.turn) into turns from added c where c.turn is distinct from null;
  if turns is not null then
    perform add_turns(turns);
  end if;

  select array_agg(distinct u.o ->> 'lane' collate "C") filter (where u.o ? 'lane'), bool_or(u.o ? 'parents')
  into lanes, has_parents from (select unnest(options)) u (o);
  if has_parents then
    with added as (
      insert into edge (parent, child, kind)
      select p.key::bigint, u.id, p.value
      from unnest(ids, tasks, replacing, options) u (id, task, replaces, o), jsonb_each_text(u.o -> 'parents') p
      where coalesce(u.task, u.replaces) is not null and p.key::bigint <> u.id
      on conflict do nothing
      returning parent
    )
    select array_agg(distinct a.parent) into parents from added a;
  end if;
  if lanes is not null or parents is not null or several_tasks then
    perform add_markers(coalesce(several_tasks, false), lanes, parents);
  end if;
end $$;

-- Checks a job given in SQL, and returns its options.
create or replace function spec_options(spec job_spec, key_mode text) returns jsonb language plpgsql as $$
declare
  mode text := case coalesce(key_mode, 'replace')
    when 'replace' then 'debounce' when 'preserve_run_at' then 'throttle' when 'unsafe_dedupe' then 'unique' end;
  problem text := case
    when spec.identifier is null then 'identifier is null'
    when mode is null then format('job_key_mode is %L, not replace, preserve_run_at or unsafe_dedupe', key_mode)
    when spec.max_attempts < 1 then format('max_attempts is %s, below 1', spec.max_attempts)
    when spec.run_at >= '9999-01-01Z' then 'run_at is past the year 9998'
    when octet_length(array_to_string(spec.flags, '')) + 4 * cardinality(spec.flags) > 65536 then 'flags are over 64 KiB'
  end;
  meta jsonb;
begin
  if problem is not null then
    raise invalid_parameter_value using message = 'pgwork: ' || problem;
  end if;
  if num_nonnulls(spec.queue_name, spec.run_at, spec.max_attempts, spec.job_key, spec.priority, spec.flags) = 0 then
    return null;
  end if;
  if spec.flags is not null then
    select jsonb_object_agg(f::label, 'true'::text) into meta from unnest(spec.flags) f where f is not null;
  end if;
  return jsonb_strip_nulls(jsonb_build_object(
    'lane', spec.queue_name, 'at', case when spec.run_at < 'epoch' then 'epoch' else spec.run_at end,
    'max_attempts', spec.max_attempts, 'priority', spec.priority, 'meta', meta,
    'key', spec.job_key, 'mode', mode, 'append', true));
end $$;

-- The result has a name, so that "select id from add_job(...)" works as in graphile-worker. The
-- arguments' collation is left behind, as in remove_job.
create or replace function add_job(
  identifier text, payload json default null, queue_name text default null, run_at timestamptz default null,
  max_attempts integer default null, job_key text default null, priority integer default null,
  flags text[] default null, job_key_mode text default 'replace', out id bigint)
language plpgsql security definer set search_path from current as $$
declare
  options jsonb := spec_options(
    (identifier, null, queue_name, run_at, max_attempts, job_key, priority, flags)::job_spec, job_key_mode collate "default");
begin
  if options is null then
    id := enqueue_one(identifier collate "default", coalesce(payload, '{}'));
  else
    id := (enqueue(array[identifier collate "default"], array[coalesce(payload, '{}')], array[options])).ids[1];
  end if;
end $$;

create or replace function add_jobs(specs job_spec[], job_key_preserve_run_at boolean default false, out id bigint)
returns setof bigint language sql security definer set search_path from current as $$
  select unnest((enqueue(
    array_agg((u.spec).identifier), array_agg(coalesce((u.spec).payload, '{}')),
    case when count(u.options) > 0 then array_agg(u.options) end)).ids)
  from (
    select s.spec, spec_options(s.spec, case when job_key_preserve_run_at then 'preserve_run_at' end) as options
    from (select unnest(specs)) s (spec)
    offset 0
  ) u
$$;
