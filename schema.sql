-- The whole pgwork schema. It can be run again, by Migrate, a migration tool or psql -f.
--
-- Public: the jobs view, add_job, add_jobs and remove_job. Everything else is private.
--
-- Three rules hold throughout:
--   * A worker never waits for an application: it skips a locked row and comes back.
--   * A producer locks nothing but its own keys. Whatever else its change affects (a lane, a
--     parent) it notes in a marker, for a worker to look at after the commit.
--   * A queue's statistics are always wrong, so joins are lateral and writes go by ctid or by
--     "= any", which leaves the planner one sensible plan. A write by ctid misses a row that
--     changed since the statement began; such a row is treated as a locked one.

select pg_catalog.set_config('pgwork.schema', 'pgwork', false),
       pg_catalog.set_config('pgwork.version', '1', false),
       pg_catalog.set_config('pgwork.oldest_client', '1', false),
       pg_catalog.set_config('pgwork.caller_path', pg_catalog.current_setting('search_path'), false);
select pg_catalog.set_config('search_path', '', false); -- so that nothing is made if the next block fails

-- Names below resolve through search_path, which each entry point pins with "from current".
do $$
declare
  schema text := quote_ident(current_setting('pgwork.schema'));
begin
  if to_regnamespace(schema) is null then
    execute 'create schema ' || schema;
  end if;
  perform set_config('search_path', schema || ', pg_temp', false);
  if to_regprocedure(schema || '.schema_version()') is not null then
    if (schema_version()).version > current_setting('pgwork.version')::integer then
      raise exception 'pgwork: schema % is newer than this script', schema;
    end if;
    -- Upgrade steps go here.
  elsif to_regtype(schema || '.job_state') is null then
    if exists (select from pg_proc where pronamespace = schema::regnamespace)
       or exists (select from pg_class where relnamespace = schema::regnamespace and relname ~
         '^(jobs?|job_.*|lease.*|edge.*|marker|step|limit_rule|charge.*|hold|schedule.*|task|worker|activity)$') then
      raise exception 'pgwork: schema % holds functions or tables that the queue would take for its own', schema
        using hint = 'Give the queue a schema of its own.';
    end if;
    create type job_state as enum ('scheduled', 'blocked', 'ready', 'succeeded', 'dead', 'canceled');
    create type job_spec as (
      identifier text, payload json, queue_name text, run_at timestamptz,
      max_attempts integer, job_key text, priority integer, flags text[]);
    create domain label as text collate "C"
      constraint names_and_keys_are_1_to_512_bytes check (octet_length(value) between 1 and 512);
    create domain payload_size as integer
      constraint a_payload_is_at_most_16_mib check (value <= 16 * 1024 * 1024);
  end if;
end $$;

------------------------------------------------------------------------------------------------
-- Tables
------------------------------------------------------------------------------------------------

-- Job ids. It also numbers places in a lane, so that they sort with the ids.
create sequence if not exists job_id;

-- A claim sets only "lease", which no index mentions, and the fillfactor leaves room for that
-- second version on the page: claims are heap-only updates.
create table if not exists job (
  id               bigint primary key,
  due_at           timestamptz not null, -- when it became ready, falls due, or expires
  created_at       timestamptz not null,
  state            job_state not null,
  priority         integer not null default 0,
  attempts         integer not null default 0, -- spent, so not counting a run under way
  size             payload_size not null,
  crashes          smallint not null default 0, -- in a row; see accuse
  rings            boolean not null default false, -- fires the wake-up trigger
  task             text collate "C" not null,
  group_name       text collate "C" not null default '',
  payload          json not null,
  lease            bigint, -- set while a worker holds the job; fences that worker's writes
  verdict          text, -- succeeded, canceled or deleted while held: applied on release
  removed          boolean, -- by remove_job while held: it gets no further run
  run_at           timestamptz, -- null for created_at
  lane             text collate "C",
  lane_place       bigint, -- set while queued in its lane; 0 for the job whose turn it is
  key              text collate "C",
  replaced_by      bigint, -- the successor that took over; see supersede
  max_attempts     integer,
  meta             jsonb,
  tick             timestamptz,
  parents          integer,
  parents_dead     integer,
  parents_canceled integer,
  errors           jsonb,
  result           json,
  finished_at      timestamptz
) with (fillfactor = 47);
create index if not exists job_ready on job (task, priority, group_name, due_at, id) where state = 'ready';
create index if not exists job_not_ready on job (state, task, due_at, id, priority) where state <> 'ready';
create index if not exists job_lane on job (lane, lane_place) where lane_place is not null;

-- One claimed batch. Renewing it touches no job.
create sequence if not exists lease_id;
create table if not exists lease (
  id         bigint primary key,
  worker     text not null,
  claimed_at timestamptz not null,
  expires_at timestamptz not null,
  revoked    boolean not null default false,
  tasks      text[] not null, -- with groups, what its jobs may belong to
  groups     text[] not null,
  job_ids    bigint[] not null
);
create index if not exists lease_expiry on lease (expires_at);

-- Producers lock a key's row; workers only remove it.
create table if not exists job_key (
  key          text collate "C",
  task         text collate "C",
  job_ids      bigint[] not null, -- the newest job last, after those it waits for
  unique_until timestamptz,
  primary key (key, task)
);

-- A child waits until all its edges are gone.
create table if not exists edge (
  parent bigint,
  child  bigint,
  kind   text not null, -- after, after_finished; for a key's successor, replaces or appends
  primary key (parent, child)
);
create index if not exists edge_child on edge (child);

-- "Look at these", from due_at on. A marker is only a prompt: looking twice does no harm.
create table if not exists marker (
  due_at    timestamptz,
  id        bigint generated always as identity,
  rings     boolean not null,
  weight    integer not null,
  lanes     text[],
  parents   bigint[],
  keys      text[],
  key_tasks text[],
  primary key (due_at, id)
);

create table if not exists step (
  job_id bigint,
  name   label,
  result json not null,
  primary key (job_id, name)
);

create table if not exists limit_rule (
  scope       text, -- task or group
  name        label, -- a group's may end in *
  concurrency integer check (concurrency > 0),
  rate        integer check (rate > 0),
  per         interval check (per > interval '0'),
  primary key (scope, name),
  check ((rate is null) = (per is null))
);
create index if not exists limit_rule_pattern on limit_rule (length(name)) where right(name, 1) = '*';

-- Claims under a rate limit. With a running total, a window's sum is two index probes.
create table if not exists charge (
  scope      text,
  name       text collate "C",
  charged_at timestamptz,
  jobs       integer not null,
  total      bigint not null,
  expires_at timestamptz not null,
  primary key (scope, name, charged_at)
);
create index if not exists charge_expiry on charge (expires_at);

-- A paused task (until infinity) or a snoozed group.
create table if not exists hold (
  scope text,
  name  label,
  until timestamptz,
  primary key (scope, name, until)
);

create sequence if not exists schedule_revision;
create table if not exists schedule (
  name     label primary key,
  revision bigint not null default nextval('schedule_revision'),
  declared boolean not null, -- in WorkOptions: only workers that declare it fire it
  cron     text not null,
  zone     text not null,
  backfill interval not null,
  next_at  timestamptz not null,
  task     label not null,
  payload  json not null,
  options  jsonb, -- as for enqueue
  stamp    boolean not null
);
create index if not exists schedule_due on schedule (next_at) where not declared;

-- Each task as the worker that started last declares it.
create table if not exists task (
  name         label primary key,
  max_attempts integer not null,
  keep         interval not null
);

create table if not exists worker (
  id          text primary key,
  host        text not null,
  pid         integer not null,
  tasks       text[] not null,
  schedules   text[] not null,
  concurrency integer not null,
  started_at  timestamptz not null,
  seen_at     timestamptz not null,
  expires_at  timestamptz not null
);

-- What workers did in each minute of the last day.
create table if not exists activity (
  minute    timestamptz,
  task      text collate "C",
  succeeded bigint not null,
  failed    bigint not null,
  max_lag   interval not null, -- the longest that a job was ready before its claim
  primary key (minute, task)
);

do $$
declare
  hot text;
begin
  alter table lease alter job_ids set storage external; -- short-lived: not worth compressing
  alter table marker alter lanes set storage external, alter parents set storage external,
    alter keys set storage external, alter key_tasks set storage external;
  foreach hot in array array['job', 'lease', 'job_key', 'edge', 'marker', 'step', 'charge', 'hold'] loop
    execute format('alter table %I set (vacuum_truncate = off, toast.vacuum_truncate = off,
      vacuum_index_cleanup = on, autovacuum_vacuum_scale_factor = 0.02,
      autovacuum_vacuum_threshold = 1000, autovacuum_vacuum_cost_limit = 2000)', hot);
  end loop;
end $$;

create or replace view jobs as
select j.id,
       j.task,
       case when j.verdict is not null then j.verdict
            when j.lease is not null then 'running'
            when j.state = 'scheduled' and j.run_at <= statement_timestamp() then 'ready'
            else j.state::text end as state,
       j.attempts + (j.lease is not null)::integer as attempt,
       case when j.removed then j.attempts + 1
            else coalesce(j.max_attempts, (select t.max_attempts from task t where t.name = j.task), 25) end as max_attempts,
       j.priority,
       coalesce(j.run_at, j.created_at) as run_at,
       j.payload,
       j.lane,
       nullif(j.group_name, '') as group_name,
       j.key,
       j.meta,
       j.errors -> -1 ->> 'error' as last_error,
       j.errors,
       j.result,
       j.tick,
       j.parents,
       j.parents_dead,
       j.parents_canceled,
       j.created_at,
       j.finished_at
from job j
where j.verdict is distinct from 'deleted';

create or replace function get_jobs(ids bigint[]) returns setof jobs
language sql stable security definer set search_path from current as $$
  select * from jobs j where j.id = any (ids)
$$;

create or replace function unfinished(ids bigint[]) returns bigint[]
language sql stable security definer set search_path from current as $$
  select array(select j.id from job j where j.id = any (ids) and j.finished_at is null and j.verdict is null)
$$;

------------------------------------------------------------------------------------------------
-- Wake-ups. The channel is the schema's name. "set pgwork.notify = off" silences all of them.
------------------------------------------------------------------------------------------------

create or replace function try_lock(purpose text) returns boolean language sql as $$
  select pg_try_advisory_xact_lock(hashtext(current_schema()), hashtext(purpose))
$$;

create or replace function notifying() returns boolean language sql stable as $$
  select coalesce(lower(current_setting('pgwork.notify', true)) not in ('off', 'false', '0'), true)
$$;

-- Returns whether notifications are on.
create or replace function notify(topic text, channel text default null) returns boolean
language plpgsql security definer set search_path from current as $$
begin
  perform pg_notify(coalesce(channel, current_schema()), topic) where notifying();
  return found;
end $$;

-- Wakes workers, from a transaction that is about to commit. A notifying commit holds a
-- cluster-wide lock through its flush, so only one transaction at a time notifies; a woken worker
-- looks again for those that kept quiet.
create or replace function wake() returns void language plpgsql as $$
begin
  if notifying() and try_lock('wake') then
    perform pg_notify(current_schema(), '');
  end if;
end $$;

-- Does what wake does, at an application's commit. SET CONSTRAINTS can fire it long before, and
-- taking the lock then would silence everyone else. Every enqueue pays for it, so it is one expression.
create or replace function ring() returns trigger language plpgsql security definer set search_path from current as $$
declare
  stack text;
begin
  get diagnostics stack = pg_context;
  if (case when not notifying() then false
           when strpos(stack, e'\n') > 0 or current_query() collate "C" ilike '%set%constraints%immediate%' then true
           else try_lock('wake') end) then
    perform pg_notify(current_schema(), '');
  end if;
  return null;
end $$;

do $$
begin
  if not exists (select from pg_trigger where tgrelid = 'job'::regclass and tgname = 'ring') then
    create constraint trigger ring after insert on job deferrable initially deferred
      for each row when (new.rings) execute function ring();
    create constraint trigger ring after insert on marker deferrable initially deferred
      for each row when (new.rings) execute function ring();
    create constraint trigger ring after insert or update of cron on schedule deferrable initially deferred
      for each row execute function ring();
  end if;
end $$;

-- Leaves markers of a bounded size. One that rings is left even with nothing in it.
create or replace function mark(
  rings boolean, lanes text[] default null, parents bigint[] default null,
  keys text[] default null, key_tasks text[] default null, delay interval default '0')
returns void language plpgsql as $$
declare
  weight integer := greatest(cardinality(lanes), cardinality(parents), cardinality(keys), 0);
begin
  if weight > 5000 then
    insert into marker (due_at, rings, weight, lanes, parents, keys, key_tasks)
    select clock_timestamp() + delay, mark.rings, count(*),
           array_agg(u.lane) filter (where u.lane is not null),
           array_agg(u.parent) filter (where u.parent is not null),
           array_agg(u.key) filter (where u.key is not null),
           array_agg(u.task) filter (where u.key is not null)
    from unnest(lanes, parents, keys, key_tasks) with ordinality u (lane, parent, key, task, n)
    group by u.n / 5000;
  elsif weight > 0 or rings then
    insert into marker (due_at, rings, weight, lanes, parents, keys, key_tasks)
    values (clock_timestamp() + delay, rings, weight, lanes, parents, keys, key_tasks);
  end if;
end $$;

------------------------------------------------------------------------------------------------
-- Enqueueing
------------------------------------------------------------------------------------------------

-- The state of a job that waits for no parent.
create or replace function waiting_state(run_at timestamptz, lane text, lane_place bigint, now timestamptz)
returns job_state language sql immutable as $$
  select case when run_at > now then 'scheduled'::job_state
              when lane is not null and lane_place is distinct from 0 then 'blocked'
              else 'ready' end
$$;

-- Joins two arrays as text, so that their items stay as they came. Otherwise the newer wins.
create or replace function append_payload(older json, newer json) returns json language sql immutable as $$
  select case when json_typeof(older) <> 'array' or json_typeof(newer) <> 'array' then newer
              when older::text ~ '^[[:space:]]*[[][[:space:]]*]' then newer
              when newer::text ~ '^[[:space:]]*[[][[:space:]]*]' then older
              else (left(rtrim(older::text, e' \t\r\n'), -1) || ',' ||
                    substr(ltrim(newer::text, e' \t\r\n'), 2))::json end
$$;

create or replace function requested_run_at(options jsonb, now timestamptz)
returns timestamptz language sql stable as $$
  select coalesce((options ->> 'at')::timestamptz, now + (options -> 'delay')::float8 * interval '1 second', now)
$$;

-- Reads enqueue's arguments as rows. A job's options, each optional, are: at, or delay in seconds;
-- priority; max_attempts; meta; lane; group; tick; parents, from id to edge kind; key, with
-- mode (unique, debounce or throttle), for in seconds, and append; and for imports, attempts and errors.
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

-- Locks the keys of a batch, in order, and rewrites the batch to what they call for, as if its
-- jobs came one by one. A job's task stays in "tasks" if it is to be inserted, moves to
-- "replacing" if it is to overwrite the job with its id, and is dropped if nothing is to be stored.
create or replace function match_keys(
  inout ids bigint[], inout places bigint[], inout tasks text[], inout payloads json[], inout options jsonb[],
  now timestamptz, may_replace boolean, out existing boolean[], out replacing text[])
language plpgsql security definer set search_path from current as $$
declare
  fresh_ids bigint[]; -- the jobs whose keys were new
  k record;
  i integer;
  known bigint[];    -- the key's jobs
  until timestamptz;
  key_row tid;
  named jsonb;       -- how often the batch names each job as a parent
  holder bigint;     -- the newest of them that is unfinished
  slot integer;      -- where in the batch the holder's content stands
  old job;
  earlier jsonb;     -- what a replaced job hands on to its replacement
  earlier_payload json;
  waits_for jsonb;
begin
  existing := array_fill(false, array[cardinality(ids)]);
  replacing := array_fill(null::text, array[cardinality(ids)]);
  with wanted as (
    select (u.o ->> 'key')::label as key, u.task::label, u.id, u.o -> 'for' as seconds
    from (select unnest(ids), unnest(tasks), unnest(options)) u (id, task, o)
    where u.o ? 'key'
  ), added as (
    insert into job_key as held (key, task, job_ids, unique_until)
    select distinct on (1, 2) w.key, w.task, array[w.id], now + w.seconds::float8 * interval '1 second'
    from wanted w order by 1, 2, w.id
    on conflict (key, task) do update set job_ids = held.job_ids where false -- only locks
    returning held.job_ids[1] as id
  )
  select array_agg(a.id) into fresh_ids from added a;
  if cardinality(fresh_ids) = cardinality(ids) then
    return;
  end if;

  for k in
    select * from (
      select u.o ->> 'key' collate "C" as key, u.task collate "C", array_agg(u.n) as entries,
             bool_or(u.id in (select unnest(fresh_ids))) as fresh
      from (select unnest(ids), unnest(tasks), unnest(options), generate_series(1, cardinality(ids))) u (id, task, o, n)
      where u.o ? 'key'
      group by 1, 2
    ) w
    where not w.fresh or cardinality(w.entries) > 1
  loop
    known := '{}'; until := null; holder := null; slot := null;
    if not k.fresh then
      -- An old snapshot may also show a row that a worker has removed since.
      select held.ctid, held.job_ids, held.unique_until,
             (select max(j.id + 0) from job j
              where j.id = any (held.job_ids) and j.finished_at is null and j.verdict is null)
      into key_row, known, until, holder
      from job_key held where held.key = k.key and held.task = k.task
      order by held.job_ids[cardinality(held.job_ids)] desc limit 1;
    end if;

    foreach i in array array(select unnest(k.entries) order by 1) loop
      if named is null and options[i] ? 'parents' then
        select coalesce(jsonb_object_agg(p.id, p.times), '{}') into named
        from (select jsonb_object_keys(o -> 'parents') as id, count(*) as times from unnest(options) o group by 1) p;
      end if;
      if options[i] ->> 'mode' = 'unique' then
        if holder is not null or until > now then
          ids[i] := coalesce(holder, known[cardinality(known)]);
          existing[i] := true;
          tasks[i] := null;
          continue;
        end if;
      -- New parents for a job that has children could close a cycle, so that job is left alone.
      elsif holder is not null and not (options[i] ? 'parents' and (blocks_a_job(holder) or
          coalesce((named -> holder::text)::integer, 0) > (options[i] -> 'parents' ? holder::text)::integer)) then
        if slot is not null then
          earlier := options[slot] || jsonb_build_object('at', requested_run_at(options[slot], now));
          earlier_payload := payloads[slot];
          if earlier -> 'lane' is distinct from options[i] -> 'lane' or (earlier ->> 'at')::timestamptz > now then
            places[slot] := places[i];
          end if;
        elsif may_replace then
          select * into old from job j
          where j.id = holder and j.lease is null and j.finished_at is null
          for no key update skip locked;
          if found then
            slot := i;
            replacing[i] := k.task;
            earlier_payload := old.payload;
            earlier := jsonb_strip_nulls(jsonb_build_object(
              'at', case when old.attempts = 0 then old.run_at end,
              'waits', (select true from edge e where e.child = holder limit 1)));
          end if;
        end if;
        if slot is not null then
          ids[i] := holder;
          existing[i] := true;
          tasks[i] := null;
          payloads[slot] := case when options[i] ? 'append'
            then append_payload(earlier_payload, payloads[i]) else payloads[i] end;
          options[slot] := options[i] || jsonb_strip_nulls(jsonb_build_object(
            'at', case when options[i] ->> 'mode' = 'throttle' then earlier -> 'at' end,
            'waits', earlier -> 'waits',
            'parents', (earlier -> 'parents') || coalesce(options[i] -> 'parents', '{}')));
          if earlier ? 'waits' and options[slot] ? 'parents' then -- count no parent twice
            options[slot] := jsonb_set(options[slot], '{parents}',
              (options[slot] -> 'parents') - array(select e.parent::text from edge e where e.child = holder));
          end if;
          continue;
        end if;
      end if;

      -- A new job, behind those of its key that have yet to end.
      select array_agg(j.id order by j.id) || ids[i],
             jsonb_object_agg(j.id, case when options[i] ? 'append' then 'appends' else 'replaces' end)
      into known, waits_for
      from job j where j.id = any (known) and (j.finished_at is null or j.lease is not null);
      if waits_for is not null then
        options[i] := options[i] || jsonb_build_object('parents', waits_for || coalesce(options[i] -> 'parents', '{}'));
      end if;
      holder := ids[i];
      slot := i;
      if not k.fresh then
        until := greatest(until, now + (options[i] -> 'for')::float8 * interval '1 second');
        update job_key held set job_ids = known, unique_until = until
        where held.ctid = key_row returning held.ctid into key_row;
      end if;
    end loop;
  end loop;
end $$;

-- Overwrites waiting jobs, which the caller has locked. One that stays in its lane keeps its
-- place, unless it is put off.
create or replace function replace_jobs(
  ids bigint[], places bigint[], tasks text[], payloads json[], options jsonb[], now timestamptz)
returns void language plpgsql security definer set search_path from current as $$
declare
  replaced bigint[];
  left_lanes text[];
begin
  with changed as (
    update job j
    set state = r.state, lane_place = r.lane_place, run_at = r.run_at,
        due_at = case when j.state = 'ready' and r.state = 'ready' then j.due_at else greatest(r.run_at, now) end,
        payload = r.payload, size = octet_length(r.payload::text), priority = r.priority,
        max_attempts = r.max_attempts, meta = r.meta, lane = r.lane, group_name = r.group_name, tick = r.tick,
        parents = coalesce(j.parents + r.parents, j.parents, r.parents), attempts = 0, crashes = 0, errors = null
    from (
      select r.*, old.ctid as tid, old.lane as old_lane, p.lane_place,
             case when r.waits then 'blocked' else waiting_state(r.run_at, r.lane, p.lane_place, now) end as state
      from requested_jobs(ids, places, tasks, payloads, options, now) r,
           lateral (select o.ctid, o.lane, o.lane_place, o.run_at from job o where o.id = r.id offset 0) old,
           lateral (select case when r.waits or r.lane is null then null
                                when r.run_at > now then
                                  case when (r.lane, r.run_at) = (old.lane, old.run_at) then old.lane_place end
                                when r.lane = old.lane then coalesce(old.lane_place, r.place)
                                else r.place end) p (lane_place)
      offset 0
    ) r
    where j.ctid = r.tid
    returning j.id, r.old_lane
  )
  select array_agg(c.id), array_agg(c.old_lane) filter (where c.old_lane is not null)
  into replaced, left_lanes from changed c;
  delete from step s where s.job_id = any (replaced);
  perform mark(true, lanes => left_lanes);
end $$;

-- A shortcut for the commonest call, one job with no options, at two thirds of enqueue's cost.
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
-- no job has any, and "existing" when no job has a key.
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
  first_new bigint;
begin
  if options is null then
    with added as (
      insert into job (id, due_at, created_at, state, size, rings, task, payload)
      select nextval('job_id'), now, now, 'ready', octet_length(u.payload::text), u.n = 1, u.task::label, u.payload
      from (select unnest(tasks), unnest(payloads), generate_series(1, cardinality(tasks))) u (task, payload, n)
      returning id
    )
    select array_agg(a.id) into ids from added a;
    return;
  end if;

  select array_agg(nextval('job_id')), bool_or(u.o ? 'key') into places, keyed from (select unnest(options)) u (o);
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

  first_new := ids[coalesce(array_position(existing, false), 1)];
  insert into job (id, due_at, run_at, created_at, state, priority, size, rings, task, group_name, payload,
                   lane, lane_place, key, max_attempts, meta, tick, parents, attempts, errors)
  select r.id, greatest(r.run_at, now), r.run_at, now,
         case when r.waits then 'blocked' else waiting_state(r.run_at, r.lane, null, now) end,
         r.priority, octet_length(r.payload::text), r.id = first_new, r.task, r.group_name, r.payload,
         r.lane, case when r.lane is not null and not r.waits and r.run_at <= now then r.place end,
         r.key, r.max_attempts, r.meta, r.tick, r.parents, r.attempts, r.errors
  from requested_jobs(ids, places, tasks, payloads, options, now) r;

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
  if lanes is not null or parents is not null then
    perform mark(false, lanes, parents);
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

create or replace function add_job(
  identifier text, payload json default null, queue_name text default null, run_at timestamptz default null,
  max_attempts integer default null, job_key text default null, priority integer default null,
  flags text[] default null, job_key_mode text default 'replace')
returns bigint language plpgsql security definer set search_path from current as $$
declare
  options jsonb := spec_options(
    (identifier, null, queue_name, run_at, max_attempts, job_key, priority, flags)::job_spec, job_key_mode);
begin
  if options is null then
    return enqueue_one(identifier, coalesce(payload, '{}'));
  end if;
  return (enqueue(array[identifier], array[coalesce(payload, '{}')], array[options])).ids[1];
end $$;

create or replace function add_jobs(specs job_spec[], job_key_preserve_run_at boolean default false)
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

------------------------------------------------------------------------------------------------
-- Finding work. A stream is the ready jobs of one task, priority and group, oldest first.
------------------------------------------------------------------------------------------------

-- Lists up to "page" streams of each surveyed task, with their first free job, from a given
-- stream on and above priority "below". It also says when upkeep next falls due, ignoring what
-- fell due before "floor".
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

------------------------------------------------------------------------------------------------
-- Limits
------------------------------------------------------------------------------------------------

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

-- For each task and group here that is limited or held, by "scope:name": how many more jobs it
-- may start and, if none, the seconds until that changes (null: when a job ends). The limits stay
-- locked until the commit.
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

-- Cuts the quotas of limited picks to their allowances, and to "room" in all. It grants job by job
-- in the order "dealt", so that a limit is shared by turns and by age like everything else.
create or replace function share_allowances(
  allowed jsonb, tasks text[], groups text[], inout quotas integer[], dealt integer[], room integer)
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
  foreach i in array dealt loop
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
    insert into limit_rule values (of_scope, of_name, concurrency, rate, per)
    on conflict (scope, name) do update set concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per;
  end if;
  perform notify('control');
end $$;

create or replace function set_paused(task text, paused boolean)
returns void language plpgsql security definer set search_path from current as $$
begin
  if paused then
    insert into hold values ('task', task, 'infinity') on conflict do nothing;
  else
    delete from hold h where h.scope = 'task' and h.name = task;
  end if;
  perform notify('control');
end $$;

------------------------------------------------------------------------------------------------
-- Claiming
------------------------------------------------------------------------------------------------

-- Workers that claim ahead do so one at a time: side by side, each would try the lock on every row
-- of the others. It is only an economy, so the wait is short, and the lock changes with the clock
-- to leave behind a claim that is stuck on a frozen client.
create or replace function await_turn(task text) returns void language plpgsql set lock_timeout = '1s' as $$
begin
  perform pg_advisory_xact_lock(hashtext(current_schema()), hashtext(task || floor(date_part('epoch', now()) / 5)));
exception when lock_not_available then
  null;
end $$;

-- Takes up to its quota from each picked stream, in order, until "total" jobs or "max_bytes" are
-- reached. Limited jobs, "room" of them at most, get a lease of their own, so that counting them
-- never reads the others. Rows come in no order. One with no id tells what a limit did to its pick.
-- A stream that is null is the only pick's; a null run_at is created_at, and a null created_at is due_at.
create or replace function claim(
  tasks text[], priorities integer[], groups text[], from_due_ats timestamptz[], from_ids bigint[], quotas integer[],
  worker_id text, lease_for interval, total integer, room integer, max_bytes integer, dealt integer[])
returns table (task text, priority integer, group_name text, lease bigint, id bigint, address tid,
               due_at timestamptz, run_at timestamptz, created_at timestamptz, payload json, lane text, details json)
language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  several boolean := cardinality(tasks) > 1;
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
    quotas := share_allowances(allowed, tasks, groups, quotas, coalesce(dealt, array_fill(1, array[quotas[1]])), room);
    return query
    select u.task, u.priority, u.group_name, null::bigint, null::bigint, null::tid,
           null::timestamptz, null::timestamptz, null::timestamptz, null::json, null::text,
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
    insert into lease values (plain_lease, worker_id, now, clock_timestamp() + lease_for, false, tasks, groups, ids);
  else
    insert into lease
    select p.lease, worker_id, now, clock_timestamp() + lease_for, false, p.tasks, p.groups, c.ids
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
  returning case when several then j.task end, case when several then j.priority end, case when several then j.group_name end,
    j.lease, j.id, j.ctid, j.due_at, nullif(j.run_at, j.created_at), nullif(j.created_at, j.due_at), j.payload, j.lane,
    case when j.attempts > 0 or j.crashes > 0
           or num_nonnulls(j.key, j.max_attempts, j.meta, j.tick, j.parents, j.errors) > 0 then
      json_build_array(j.attempts, j.crashes, j.key, j.max_attempts, j.meta, j.tick,
                       j.parents, j.parents_dead, j.parents_canceled, j.errors)
    end;

  if limited_lease is not null then
    perform charge_lease(limited_lease, allowed);
  end if;
end $$;

-- A crash counts against every job that the worker held, up to three. From then on the job is a
-- suspect: only a crash while it runs counts, and it is counted here, beforehand. Seven is the end.
create or replace function accuse(job_id bigint, lease_id bigint)
returns boolean language plpgsql security definer set search_path from current as $$
begin
  update job j set crashes = j.crashes + 1
  where j.ctid = (select h.ctid from job h where h.id = job_id and h.lease = lease_id for no key update skip locked);
  return found;
end $$;

------------------------------------------------------------------------------------------------
-- While a job runs
------------------------------------------------------------------------------------------------

create or replace function register_worker(
  worker_id text, host text, pid integer, tasks text[], schedules text[], concurrency integer, lease_for interval)
returns void language sql security definer set search_path from current as $$
  insert into worker values (worker_id, host, pid, tasks, schedules, concurrency, now(), now(), now() + lease_for)
  on conflict (id) do update set seen_at = excluded.seen_at, expires_at = excluded.expires_at
$$;

create or replace function declare_tasks(names text[], max_attempts integer[], keeps interval[])
returns void language sql security definer set search_path from current as $$
  insert into task select * from unnest(names, max_attempts, keeps) order by 1
  on conflict (name) do update set max_attempts = excluded.max_attempts, keep = excluded.keep
$$;

create or replace function unregister_worker(worker_id text)
returns void language sql security definer set search_path from current as $$
  delete from worker w where w.id = worker_id
$$;

create or replace function record_activity(tasks text[], succeeded bigint[], failed bigint[], lags interval[])
returns void language sql security definer set search_path from current as $$
  insert into activity as a
  select date_trunc('minute', now(), 'UTC'), u.* from unnest(tasks, succeeded, failed, lags) u order by 2
  on conflict (minute, task) do update set succeeded = a.succeeded + excluded.succeeded,
    failed = a.failed + excluded.failed, max_lag = greatest(a.max_lag, excluded.max_lag)
$$;

-- Returns the leases that were renewed. Like settle, it locks them in order.
create or replace function renew(lease_ids bigint[], lease_for interval)
returns bigint[] language plpgsql security definer set search_path from current as $$
declare
  live bigint[] := array(
    select l.id from lease l where l.id = any (lease_ids) and not l.revoked order by l.id for no key update);
begin
  update lease l set expires_at = clock_timestamp() + lease_for where l.id = any (live);
  return live;
end $$;

-- Which of these running jobs were canceled or deleted.
create or replace function withdrawn(ids bigint[])
returns bigint[] language sql stable security definer set search_path from current as $$
  select array(select j.id from job j where j.id = any (ids) and j.verdict in ('canceled', 'deleted'))
$$;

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

create or replace function stored_steps(of_job bigint) returns table (name text, result json)
language sql stable security definer set search_path from current as $$
  select s.name, s.result from step s where s.job_id = of_job
$$;

-- The lock on the lease keeps a rescue from overtaking the write.
create or replace function store_step(of_job bigint, lease_id bigint, step_name text, step_result json)
returns boolean language plpgsql security definer set search_path from current as $$
begin
  perform from lease l where l.id = lease_id and not l.revoked for key share;
  if not found or not exists (select from job j where j.id = of_job and j.lease = lease_id) then
    return false;
  end if;
  insert into step values (of_job, step_name, step_result) on conflict do nothing;
  return true;
end $$;

------------------------------------------------------------------------------------------------
-- Ending jobs
------------------------------------------------------------------------------------------------

-- What follows when jobs leave a worker or the table: their steps go with them, and their lanes,
-- children and keys get a marker. It must run after the statement that changed the jobs, or it
-- could miss a child that free_children has already looked at. Returns whether it left a marker.
create or replace function aftermath(
  rings boolean, ids bigint[], deleted bigint[], lanes text[], keys text[], key_tasks text[])
returns boolean language plpgsql as $$
declare
  lowest bigint;
  highest bigint;
  parents bigint[];
begin
  select min(u.id), max(u.id) into lowest, highest from (select unnest(ids)) u (id);
  if exists (select from step s where s.job_id between lowest and highest) then
    delete from step s where s.job_id = any (deleted);
  end if;
  -- A change made outside a worker may overlap the commit of a child that it can't yet see.
  if rings or exists (select from edge e where e.parent between lowest and highest) then
    parents := ids;
  end if;
  if num_nonnulls(lanes, parents, keys) = 0 then
    return false;
  end if;
  perform mark(rings, lanes, parents, keys, key_tasks);
  return true;
end $$;

create or replace function with_error(errors jsonb, attempt integer, error text) returns jsonb language sql as $$
  select case when jsonb_array_length(errors) >= 10 then errors - 0 else coalesce(errors, '[]') end
         || jsonb_build_object('attempt', attempt, 'at', clock_timestamp(), 'error', error)
$$;

-- Takes jobs off their leases. An outcome is succeeded, failed (retry after the delay), dead,
-- snoozed, group_snoozed, returned (never started), interrupted or crashed; a verdict overrides
-- it. The ids of jobs that are locked come back as "pending". "succeeded" and "failed" number the
-- outcomes from 1, since a stale run and the current one may both be among them.
create or replace function release(
  ids bigint[], leases bigint[], outcomes text[], delays interval[], keeps interval[], messages text[], results json[],
  out pending bigint[], out succeeded bigint[], out failed bigint[], out marked boolean, out requeued boolean)
language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
  released bigint[];
  deleted bigint[];
  lanes text[];
  keys text[];
  key_tasks text[];
  keyed_again bigint[];
begin
  with locked as (
    select u.*, j.*, e.ending, e.ending = 'deleted' or (e.ending = 'succeeded' and u.keep = '0') as goes,
           e.ending in ('succeeded', 'dead', 'canceled', 'deleted') as ends
    from unnest(ids, leases, outcomes, delays, keeps, messages, results)
         with ordinality u (id, lease, outcome, delay, keep, message, result, n),
    lateral (select j.ctid as tid, j.verdict, j.removed, j.crashes, j.attempts, j.max_attempts, j.task, j.lane, j.key
             from job j where j.id = u.id and j.lease = u.lease for update skip locked) j,
    lateral (select case when j.verdict is not null then j.verdict
                         when u.outcome = 'crashed' and j.crashes >= 7 then 'dead'
                         when u.outcome = 'failed' and (j.removed or j.attempts + 1 >= j.max_attempts) then 'dead'
                         when j.removed and u.outcome not in ('succeeded', 'dead') then 'canceled'
                         else u.outcome end) e (ending)
  ), dropped as (
    delete from job j using locked l where j.ctid = l.tid and l.goes
    returning l.*
  ), changed as (
    update job j
    set lease = null, verdict = null, removed = null,
        state = case when l.ends then l.ending::job_state when l.delay > '0' then 'scheduled' else 'ready' end,
        due_at = case when l.ending = 'succeeded' then now + l.keep
                      when l.ends then 'infinity'
                      when l.delay is not null then now + l.delay
                      else j.due_at end,
        run_at = case when not l.ends and l.delay is not null then now + l.delay else j.run_at end,
        finished_at = case when l.ends then now end,
        lane_place = case when not l.ends then j.lane_place end,
        attempts = j.attempts + (l.outcome in ('succeeded', 'failed', 'dead') or l.ending = 'succeeded')::integer,
        crashes = case l.outcome when 'crashed' then j.crashes + (j.crashes < 3)::integer
                                 when 'interrupted' then j.crashes - (j.crashes > 3)::integer
                                 when 'returned' then j.crashes
                                 else 0 end,
        result = case when l.ending = 'succeeded' then coalesce(l.result, j.result) end,
        errors = case when l.ending in ('failed', 'dead') then with_error(j.errors, j.attempts + 1, coalesce(l.message,
                   'the worker crashed seven times in a row with this job, the last time running nothing else'))
                 else j.errors end
    from locked l where j.ctid = l.tid and not l.goes
    returning l.*
  )
  select array_agg(r.id), array_agg(r.id) filter (where r.goes), array_agg(r.n) filter (where r.ending = 'succeeded'),
         array_agg(r.n) filter (where r.ending in ('failed', 'dead')),
         array_agg(r.lane) filter (where r.ends and r.lane is not null),
         array_agg(r.key) filter (where r.ends and r.key is not null),
         array_agg(r.task) filter (where r.ends and r.key is not null), coalesce(bool_or(not r.ends), false),
         array_agg(r.id) filter (where not r.ends and r.key is not null)
  into released, deleted, succeeded, failed, lanes, keys, key_tasks, requeued, keyed_again
  from (select * from dropped union all select * from changed) r;

  if cardinality(released) is distinct from cardinality(ids) then
    select array_agg(u.id) into pending
    from unnest(ids, leases) u (id, lease), lateral (select from job j where j.id = u.id and j.lease = u.lease offset 0) j;
  end if;
  if keyed_again is not null then
    perform supersede_all(keyed_again); -- before anyone can claim them again
  end if;
  if 'group_snoozed' = any (outcomes) then
    insert into hold
    select 'group', j.group_name, now + max(u.delay)
    from unnest(ids, outcomes, delays) u (id, outcome, delay),
         lateral (select j.group_name from job j where j.id = u.id and j.group_name <> '' offset 0) j
    where u.outcome = 'group_snoozed' and u.id = any (released)
    group by j.group_name
    on conflict do nothing;
    perform notify('control');
  end if;
  marked := aftermath(false, released, deleted, lanes, keys, key_tasks);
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

-- Deletes plain successes, found where their claim left them, and returns those that remain or null.
-- A row that nobody has locked since (xmax) needs no lock first; the timeout covers one taken at the
-- last instant.
create or replace function delete_done(ids bigint[], addresses tid[], leases bigint[])
returns bigint[] language plpgsql set lock_timeout = '10ms' as $$
declare
  locked boolean;
  deleted integer;
begin
  foreach locked in array '{false,true}'::boolean[] loop
    if locked then
      addresses := array(select j.ctid from job j where j.ctid = any (addresses) and j.lease = any (leases) for update skip locked);
    end if;
    delete from job j
    where j.ctid = any (addresses) and (locked or j.xmax = j.xmin or j.xmax = 0) and j.lease = any (leases)
      and j.verdict is null and (j.id in (select unnest(ids))) is true;
    get diagnostics deleted = row_count;
    if deleted = cardinality(ids) then
      return null;
    end if;
  end loop;
  return (select array_agg(j.id) from job j where j.id = any (ids));
end $$;

-- Stores a worker's outcomes. "done" are as for delete_done, with the lanes and keys that they leave,
-- and the rest as for release, with the jobs that follow from them, by number. "closing" are the
-- leases that this empties. "stirred" says that there may be new work.
create or replace function settle(
  done bigint[], done_addresses tid[], done_leases bigint[], done_lanes text[], done_keys text[], done_key_tasks text[],
  ids bigint[], leases bigint[], outcomes text[], delays interval[], keeps interval[], messages text[], results json[],
  then_owners bigint[], then_tasks text[], then_payloads json[], then_options jsonb[], closing bigint[],
  out pending bigint[], out failed bigint[], out stirred boolean)
language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  marked boolean := false;
  rest record;
begin
  stirred := false;
  if cardinality(done) > 0 then
    pending := delete_done(done, done_addresses, done_leases);
    if pending is not null then
      done := array(select unnest(done) except select unnest(pending));
    end if;
    marked := aftermath(false, done, done, done_lanes, done_keys, done_key_tasks);
  end if;

  if cardinality(ids) > 0 then
    rest := release(ids, leases, outcomes, delays, keeps, messages, results);
    pending := pending || rest.pending;
    marked := marked or rest.marked;
    failed := rest.failed;
    stirred := rest.requeued;
    if cardinality(then_owners) > 0 then
      perform enqueue_owned(rest.succeeded, then_owners, then_tasks, then_payloads, then_options);
      stirred := true;
    end if;
  end if;

  if marked and advance(now) is null then
    stirred := true; -- another worker is advancing, and may not see these markers
  end if;
  if stirred then
    perform wake();
  end if;
  stirred := stirred or marked;

  if cardinality(closing) > 0 then
    delete from lease l where l.id = any (array(
      select c.id from lease c
      where c.id = any (closing)
        and (pending is null or not exists (select from job j where j.id = any (pending) and j.lease = c.id offset 0))
      order by c.id for update));
  end if;
end $$;

-- Keeps jobs as they are until the commit, so that a caller can check them and then change them.
create or replace function lock_jobs(ids bigint[])
returns void language plpgsql security definer set search_path from current as $$
begin
  perform from job j where j.id = any (ids) order by j.id for update;
end $$;

-- A held job gets a verdict, and keeps its lane and key until its handler has returned.
create or replace function cancel_jobs(ids bigint[])
returns integer language plpgsql security definer set search_path from current as $$
declare
  canceled integer;
  held boolean;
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
  into canceled, held, ended, lanes, keys, key_tasks from changed c;
  perform aftermath(true, ended, null, lanes, keys, key_tasks);
  if held then
    perform notify('control');
  end if;
  return canceled;
end $$;

-- Returns whether the job was canceled, or null if there is none.
create or replace function cancel_job(job_id bigint)
returns boolean language plpgsql security definer set search_path from current as $$
begin
  if cancel_jobs(array[job_id]) > 0 then
    return true;
  end if;
  return (select false from jobs j where j.id = job_id);
end $$;

create or replace function jobs_of_key(of_key text, of_task text) returns bigint[] language sql stable as $$
  select array(select unnest(k.job_ids) from job_key k where k.key = of_key and (of_task is null or k.task = of_task))
$$;

create or replace function cancel_key(task text, key text)
returns integer language sql security definer set search_path from current as $$
  select cancel_jobs(jobs_of_key(key, task))
$$;

-- A parent that is gone counts as succeeded, so one that hasn't must stay while a job waits for it.
create or replace function blocks_a_job(job_id bigint) returns boolean language sql stable as $$
  select exists (
    select from edge e, lateral (select from job c where c.id = e.child and c.finished_at is null offset 0) c
    where e.parent = job_id and e.kind like 'after%')
$$;

-- Passes over jobs that still block another. A held job vanishes now, and goes when it is released.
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
  delete from edge e where e.child = any (deleted);
  perform aftermath(true, deleted, deleted, lanes, keys, key_tasks);
  return cardinality(ids);
end $$;

-- Removes the waiting job with this key, and returns its id. A running job finishes its attempt
-- and gets no other. A job that others wait for is canceled instead.
create or replace function remove_job(job_key text, identifier text default null)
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

-- Runs dead, canceled and backing-off jobs now, with fresh attempts. A finished job rejoins its
-- lane at the back, and is passed over if its key or its work has gone to another job.
create or replace function retry_jobs(ids bigint[])
returns integer language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  keyed record;
  revived bigint[] := '{}';
  tids tid[];
  lanes text[];
begin
  for keyed in
    select j.id, j.key, j.task, row_number() over (partition by j.key, j.task order by j.id desc) = 1 as newest
    from job j where j.id = any (ids) and j.key is not null and j.state::text in ('dead', 'canceled')
      and (j.replaced_by is null or blocks_a_job(j.id))
    order by j.key, j.task
  loop
    if keyed.newest then
      insert into job_key as k values (keyed.key, keyed.task, array[keyed.id])
      on conflict (key, task) do update set job_ids = k.job_ids where false; -- only locks
      update job_key k set job_ids = array[keyed.id]
      where k.key = keyed.key and k.task = keyed.task and not exists (
        select from job j where j.id = any (k.job_ids) and (j.finished_at is null or j.lease is not null) offset 0);
      if found then
        revived := revived || keyed.id;
      end if;
    end if;
  end loop;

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
    returning j.lane
  )
  select array_agg(c.lane) filter (where c.lane is not null) into lanes from changed c;
  perform mark(cardinality(tids) > 0, lanes);
  return cardinality(tids);
end $$;

------------------------------------------------------------------------------------------------
-- Making jobs ready
------------------------------------------------------------------------------------------------

-- Wakes scheduled jobs that have fallen due, and returns how many. It takes a page of the oldest
-- and, if asked, a page of those more urgent than any of them, which reads the index of all that are due.
create or replace function promote(tasks text[], floor timestamptz, urgent_too boolean)
returns integer language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  promoted integer;
  lanes text[];
  page integer := greatest(100, 4000 / cardinality(tasks));
begin
  with due as (
    select d.* from unnest(tasks) t (task), lateral (
      with oldest as (
        select j.ctid as tid, j.due_at, j.id, j.priority from job j
        where j.state = 'scheduled' and j.task = t.task and j.due_at between floor and now
        order by j.due_at, j.id limit page for no key update skip locked
      ), urgent as (
        select j.ctid as tid, j.due_at, j.id, j.priority from job j
        where urgent_too and j.state = 'scheduled' and j.task = t.task and j.lane is null
          and j.due_at between (select max(o.due_at) from oldest o) and now
          and j.priority < (select min(o.priority) from oldest o having count(*) = page)
        order by j.due_at, j.id limit page for no key update skip locked
      )
      select * from oldest union all select * from urgent
    ) d
    order by d.due_at, d.id
  ), changed as (
    update job j
    set state = waiting_state(now, j.lane, j.lane_place, now),
        lane_place = case when j.lane is not null then coalesce(j.lane_place, nextval('job_id')) end
    from due d where j.ctid = d.tid
    returning j.lane
  )
  select count(*), array_agg(c.lane) filter (where c.lane is not null) into promoted, lanes from changed c;
  perform mark(promoted > 0, lanes);
  return promoted;
end $$;

-- Whether a job's children can wait for its successor instead. They can't if that has other
-- parents, since it may be waiting for one of them.
create or replace function can_hand_over(older_id bigint, newer_id bigint) returns boolean language sql stable as $$
  select not exists (
    select from edge e where e.child = newer_id and (e.parent <> older_id or e.kind like 'after%') offset 0)
$$;

-- Moves a job's children to its successor. Returns false, having moved none, if one is locked.
create or replace function hand_over(older_id bigint, newer_id bigint) returns boolean language plpgsql as $$
declare
  children bigint[] := array(select e.child from edge e where e.parent = older_id and e.kind like 'after%');
begin
  if (select count(*) from job j where j.id = any (children))
     > (select count(*) from (select from job j where j.id = any (children) for no key update skip locked) l) then
    return false;
  end if;
  with moved as (
    delete from edge e where e.parent = older_id and (e.child in (select unnest(children))) is true returning e.child, e.kind)
  insert into edge select newer_id, m.child, m.kind from moved m on conflict do nothing;
  return true;
end $$;

-- A key's successor takes over from a job that is neither running nor finished, and inherits its
-- children. Where it can't, both run. Returns false if any of them is locked.
create or replace function supersede(older_id bigint, newer_id bigint, appends boolean) returns boolean language plpgsql as $$
declare
  older job;
  newer job;
  joined json;
begin
  if (select count(*) from (select from job j where j.id in (older_id, newer_id) for no key update skip locked) l) < 2 then
    return false;
  end if;
  select * into older from job j where j.id = older_id and j.lease is null and j.finished_at is null;
  select * into newer from job j where j.id = newer_id and j.finished_at is null;
  joined := case when appends then append_payload(older.payload, newer.payload) end;
  if older.id is null or newer.id is null or octet_length(joined::text) > 16 * 1024 * 1024
     or exists (select from edge e where e.child = older_id and e.kind like 'after%') -- its parents still count
     or (blocks_a_job(older_id) and not can_hand_over(older_id, newer_id)) then
    return true;
  elsif not hand_over(older_id, newer_id) then
    return false;
  end if;
  update job j set payload = joined, size = octet_length(joined::text) where j.id = newer_id and appends;
  perform cancel_jobs(array[older_id]);
  update job j
  set errors = with_error(j.errors, j.attempts, format('replaced by job %s, which has the same key', newer_id)),
      replaced_by = newer_id, due_at = clock_timestamp() + interval '1 day'
  where j.id = older_id;
  return true;
end $$;

-- Returns those of the jobs that have a successor which could not take over yet.
create or replace function supersede_all(ids bigint[]) returns bigint[] language sql as $$
  select array(
    select pair.parent from (
      select e.parent, e.child, e.kind
      from edge e, lateral (select from job p where p.id = e.parent and p.lease is null and p.finished_at is null offset 0) p
      where e.parent = any (ids) and e.kind in ('replaces', 'appends')
      order by 1, 2 offset 0
    ) pair
    where not supersede(pair.parent, pair.child, pair.kind = 'appends'))
$$;

-- Removes the edges that these parents no longer hold, and frees the children that have none left.
-- Returns the lanes that those joined, and the parents to look at again.
create or replace function free_children(parent_ids bigint[], out freed integer, out lanes text[], out again bigint[])
language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
  page constant integer := 10000;
  edges tid[];
  edge_parents bigint[];
  edge_children bigint[];
  endings text[];
  children bigint[];
  stuck bigint[];
  waiting bigint[]; -- parents whose own end will leave a marker
  present bigint[]; -- the others that exist
  replaced record;
begin
  select array_agg(p.id) filter (where p.waits), array_agg(p.id) filter (where not p.waits) into waiting, present
  from (select j.id, num_nonnulls(j.lease, j.finished_at, j.key) = 0 as waits from job j where j.id = any (parent_ids)) p;
  if waiting is not null then
    parent_ids := array(select p.id from unnest(parent_ids) p (id) where p.id not in (select unnest(waiting)));
  end if;

  -- A settle under way may have missed these edges, and would be missed here in turn.
  again := array(
    select j.id from job j where j.id = any (present) and j.lease is not null
    except
    select * from (select j.id from job j where j.id = any (present) and j.lease is not null for key share skip locked) l);

  again := again || supersede_all(present);
  for replaced in -- these have children that came after the takeover
    select j.id, j.replaced_by from job j
    where j.id = any (present)
      and case when j.replaced_by is not null then blocks_a_job(j.id) and can_hand_over(j.id, j.replaced_by) end
  loop
    again := again || case when hand_over(replaced.id, replaced.replaced_by) then replaced.replaced_by else replaced.id end;
    parent_ids := array_remove(parent_ids, replaced.id);
  end loop;

  select array_agg(x.tid), array_agg(x.parent), array_agg(x.child), array_agg(x.ending)
  into edges, edge_parents, edge_children, endings
  from (
    select e.tid, p.id as parent, e.child, case when e.kind = 'after_finished' then p.ending end as ending
    from (select u.id, coalesce(case when u.id in (select unnest(present)) then
                   (select j.state::text from job j where j.id = u.id) end, 'succeeded') as ending
          from unnest(parent_ids) u (id) offset 0) p,
    lateral (select e.ctid as tid, e.child, e.kind from edge e
             where e.parent = p.id and (p.ending = 'succeeded' or e.kind <> 'after') offset 0) e
    where p.ending in ('succeeded', 'dead', 'canceled')
    limit page
  ) x;
  if edges is null then
    return;
  elsif cardinality(edges) = page then
    perform mark(false, parents => parent_ids);
  end if;

  -- An edge changes only under its child's lock.
  children := array(select j.id from job j where j.id = any (edge_children) for no key update skip locked);
  stuck := array(select j.id from job j where j.id = any (edge_children) except select unnest(children));
  again := again || array(select u.parent from unnest(edge_parents, edge_children) u (parent, child) where u.child = any (stuck));
  delete from edge e where e.ctid = any (edges) and e.child <> all (stuck);

  update job j
  set parents_dead = coalesce(j.parents_dead, 0) + t.dead, parents_canceled = coalesce(j.parents_canceled, 0) + t.canceled
  from (
    select (select c.ctid from job c where c.id = u.child) as tid,
           count(*) filter (where u.ending = 'dead') as dead, count(*) filter (where u.ending = 'canceled') as canceled
    from unnest(edge_children, endings) u (child, ending)
    where u.ending <> 'succeeded' and u.child <> all (stuck)
    group by u.child
  ) t
  where j.ctid = t.tid;

  with changed as (
    update job j
    set state = waiting_state(j.run_at, j.lane, null, now), due_at = greatest(j.run_at, now),
        lane_place = case when j.lane is not null and j.run_at <= now then j.id end
    where j.id = any (children) and j.state::text = 'blocked' and j.lane_place is null
      and not exists (select from edge e where e.child = j.id offset 0)
    returning j.lane
  )
  select count(*), array_agg(c.lane) filter (where c.lane is not null) into freed, lanes from changed c;
end $$;

-- Gives each idle lane to its first job. If that job is locked, the lane is looked at again: the
-- second is never taken.
create or replace function move_lanes(lanes text[], out moved integer, out again text[]) language plpgsql as $$
begin
  with head as (
    select h.* from (select distinct unnest(lanes) collate "C") l (lane), lateral (
      select j.ctid as tid, j.lane, j.lane_place from job j
      where j.lane = l.lane and j.lane_place is not null order by j.lane_place limit 1
    ) h
    where h.lane_place > 0
  ), changed as (
    update job j set state = 'ready', lane_place = 0, due_at = clock_timestamp()
    where j.ctid = any (array(
      select l.ctid from job l where l.ctid = any (array(select h.tid from head h)) for no key update skip locked))
    returning j.lane
  )
  select (select count(*) from changed), array(select h.lane from head h except select c.lane from changed c)
  into moved, again;
end $$;

-- Removes keys whose jobs have all ended. One that is locked, or still unique, gets a later marker.
create or replace function drop_keys(keys text[], tasks text[]) returns void language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
  later record;
begin
  for later in
    with unused as (
      select k.* from (select distinct * from unnest(keys, tasks)) u (key, task),
        lateral (select k.ctid as tid, k.* from job_key k where k.key = u.key and k.task = u.task offset 0) k
      where not exists (select from job j where j.id = any (k.job_ids) and j.finished_at is null offset 0)
    ), gone as (
      delete from job_key k where k.ctid = any (array(
        select l.ctid from job_key l
        where l.ctid = any (array(select u.tid from unused u where u.unique_until is null or u.unique_until <= now))
        for update skip locked))
      returning k.ctid as tid
    )
    select array_agg(u.key) as keys, array_agg(u.task) as tasks,
           greatest(max(u.unique_until) - now, interval '100 milliseconds') as delay
    from unused u where u.tid not in (select g.tid from gone g)
    group by date_trunc('minute', greatest(u.unique_until, now))
  loop
    perform mark(false, keys => later.keys, key_tasks => later.tasks, delay => later.delay);
  end loop;
end $$;

-- Consumes markers, and returns how many, or null while another worker is doing so. They are
-- deleted before anything is read, so a change that commits meanwhile keeps its own marker.
create or replace function advance(floor timestamptz)
returns integer language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  retry constant interval := '25 milliseconds';
  consumed integer;
  lanes text[];
  parents bigint[];
  keys text[];
  key_tasks text[];
  r record;
  turned record;
  woken boolean := false;
begin
  if not try_lock('advance') then
    return null;
  end if;
  with taken as (
    delete from marker m where m.ctid = any (array(
      select d.tid from (
        select m.ctid as tid, sum(m.weight) over (order by m.due_at, m.id rows unbounded preceding) - m.weight as before
        from marker m where m.due_at between floor and now order by m.due_at, m.id limit 5000
      ) d where d.before < 5000))
    returning m.*
  )
  select (select count(*) from taken), array(select unnest(t.lanes) from taken t),
         array(select distinct unnest(t.parents) from taken t),
         array(select unnest(t.keys) from taken t), array(select unnest(t.key_tasks) from taken t)
  into consumed, lanes, parents, keys, key_tasks;

  if cardinality(parents) > 0 then
    r := free_children(parents);
    lanes := lanes || r.lanes;
    woken := r.freed > 0;
    perform mark(false, parents => r.again, delay => retry);
  end if;
  if cardinality(lanes) > 0 then
    turned := move_lanes(lanes);
    woken := woken or turned.moved > 0;
    perform mark(false, lanes => turned.again, delay => retry);
  end if;
  if cardinality(keys) > 0 then
    perform drop_keys(keys, key_tasks);
  end if;
  if woken then
    perform wake();
  end if;
  return consumed;
end $$;

------------------------------------------------------------------------------------------------
-- Schedules. Ticks are worked out in Go.
------------------------------------------------------------------------------------------------

-- A schedule whose times are unchanged keeps its next tick, and so catches up.
create or replace function set_schedule(
  name text, declared boolean, cron text, zone text, backfill interval, next_at timestamptz,
  task text, payload json, options jsonb, stamp boolean)
returns void language sql security definer set search_path from current as $$
  insert into schedule as s (name, declared, cron, zone, backfill, next_at, task, payload, options, stamp)
  values (name, declared, cron, zone, backfill, next_at, task, payload, options, stamp)
  on conflict (name) do update
  set revision = excluded.revision, declared = excluded.declared, cron = excluded.cron, zone = excluded.zone,
      backfill = excluded.backfill, task = excluded.task, payload = excluded.payload, options = excluded.options,
      stamp = excluded.stamp,
      next_at = case when (s.cron, s.zone) = (excluded.cron, excluded.zone) then s.next_at else excluded.next_at end
$$;

create or replace function remove_schedule(of_name text)
returns boolean language plpgsql security definer set search_path from current as $$
begin
  delete from schedule s where s.name = of_name;
  return found;
end $$;

create or replace function due_schedules(own_schedules text[], floor timestamptz, page integer, max_bytes integer)
returns table (name text, revision bigint, cron text, zone text, backfill interval, next_at timestamptz,
               task text, payload json, options jsonb, stamp boolean, now timestamptz)
language sql security definer set search_path from current as $$
  select d.name, d.revision, d.cron, d.zone, d.backfill, d.next_at, d.task, d.payload, d.options, d.stamp, now()
  from (
    select s.*, sum(octet_length(s.payload::text)) over (rows between unbounded preceding and 1 preceding) as before
    from (
      select * from (select * from schedule s where s.name = any (own_schedules) and s.declared and s.next_at <= now()
                     for no key update skip locked) declared
      union all
      select * from (select * from schedule s where not s.declared and s.next_at between floor and now()
                     order by s.next_at limit page for no key update skip locked) made
    ) s
  ) d
  where coalesce(d.before, 0) < max_bytes
$$;

-- Moves schedules on and enqueues their ticks, each owned by its schedule's revision. Of workers
-- that read the same revision, one wins. Returns how many schedules moved.
create or replace function fire_schedules(
  names text[], revisions bigint[], next_ats timestamptz[], owners bigint[], tasks text[], payloads json[], options jsonb[])
returns integer language plpgsql security definer set search_path from current as $$
declare
  won bigint[];
begin
  with moved as (
    update schedule s set next_at = u.next_at, revision = default
    from unnest(names, revisions, next_ats) u (name, revision, next_at),
         lateral (select l.ctid from schedule l where l.name = u.name and l.revision = u.revision
                  for no key update skip locked) l
    where s.ctid = l.ctid
    returning u.revision
  )
  select array_agg(m.revision) into won from moved m;
  perform enqueue_owned(won, owners, tasks, payloads, options);
  return coalesce(cardinality(won), 0);
end $$;

------------------------------------------------------------------------------------------------
-- Upkeep
------------------------------------------------------------------------------------------------

-- Frees the jobs of leases that expired before a given time, and returns how many. A
-- lease is revoked first, which ends its renewals, and stays until no job carries it: one that is
-- locked now may yet be rolled back.
create or replace function rescue(expired_before timestamptz)
returns integer language plpgsql security definer set search_path from current as $$
declare
  expired record;
  r record;
  rescued integer := 0;
begin
  for expired in
    select l.id, l.job_ids, l.revoked from lease l where l.expires_at < expired_before
    limit 1000 for update skip locked
  loop
    select cardinality(held.ids) as held, freed.pending into r
    from (select array_agg(j.id) as ids, array_agg(j.lease) as leases, array_agg('crashed'::text) as outcomes,
                 array_agg(coalesce((select t.keep from task t where t.name = j.task), '0')) as keeps
          from job j where j.id = any (expired.job_ids) and j.lease = expired.id) held,
         release(held.ids, held.leases, held.outcomes, null, held.keeps, null, null) freed;
    rescued := rescued + coalesce(r.held, 0) - coalesce(cardinality(r.pending), 0);
    if r.pending is null then
      delete from lease l where l.id = expired.id;
    elsif not expired.revoked then
      update lease l set revoked = true where l.id = expired.id;
    end if;
    exit when rescued > 50000;
  end loop;
  perform mark(rescued > 0);
  return rescued;
end $$;

-- Removes what has expired, and returns whether more is waiting.
create or replace function sweep(tasks text[])
returns boolean language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  page constant integer := 5000;
  deleted bigint[];
  charges integer;
begin
  with gone as (
    delete from job j where j.ctid = any (array(
      select e.ctid from unnest(tasks) t (task), unnest('{succeeded,canceled}'::job_state[]) s (state), lateral (
        select j.ctid from job j
        where j.state <> 'ready' and j.state = s.state and j.task = t.task and j.due_at <= now
          and (s.state = 'succeeded' or not blocks_a_job(j.id))
        order by j.due_at limit page for update skip locked
      ) e limit page))
    returning j.id
  )
  select array_agg(g.id) into deleted from gone g;
  if deleted is not null then
    perform aftermath(false, deleted, deleted, null, null, null);
  end if;

  delete from charge c where c.ctid = any (array(
    select e.ctid from charge e where e.expires_at < now limit page for update skip locked));
  get diagnostics charges = row_count;
  delete from hold h where h.ctid = any (array(select e.ctid from hold e where e.until < now for update skip locked));
  delete from worker w where w.ctid = any (array(select e.ctid from worker e where e.expires_at < now for update skip locked));
  delete from activity a where a.ctid = any (array(
    select e.ctid from activity e where e.minute < now - interval '1 day' for update skip locked));
  return page in (coalesce(cardinality(deleted), 0), charges);
end $$;

------------------------------------------------------------------------------------------------
-- Plans, privileges and version
------------------------------------------------------------------------------------------------

do $$
declare
  entry regprocedure;
begin
  for entry in
    select p.oid from pg_proc p
    where p.pronamespace = quote_ident(current_schema())::regnamespace and p.prosecdef
  loop
    execute format('revoke all on function %s from public', entry);
    -- The way in only inserts, and every setting costs it time.
    if entry::text !~ '^(enqueue|enqueue_one|add_jobs?|notify|ring)[(]' then
      execute format('alter function %s set plan_cache_mode = force_generic_plan set jit = off set work_mem = 32768
        set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off
        set enable_mergejoin = off set enable_memoize = off set max_parallel_workers_per_gather = 0', entry);
    end if;
  end loop;

  -- A function rather than a row, so that reading it takes no lock.
  execute format('create or replace function schema_version(out version integer, out oldest_client integer)
    language sql as %L', format('select %s, %s', current_setting('pgwork.version'), current_setting('pgwork.oldest_client')));
end $$;

select pg_catalog.set_config('search_path', pg_catalog.current_setting('pgwork.caller_path'), false);
