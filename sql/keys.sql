-- Keys: unique, debounced and throttled jobs, and their successors.

-- Joins two arrays as text, so that their items stay as they came. Otherwise the newer wins.
create or replace function append_payload(older json, newer json) returns json language sql immutable as $$
  select case when json_typeof(older) <> 'array' or json_typeof(newer) <> 'array' then newer
              when older::text ~ '^[[:space:]]*[[][[:space:]]*]' then newer
              when newer::text ~ '^[[:space:]]*[[][[:space:]]*]' then older
              else (left(rtrim(older::text, e' \t\r\n'), -1) || ',' ||
                    substr(ltrim(newer::text, e' \t\r\n'), 2))::json end
$$;

create or replace function jobs_of_key(of_key text, of_task text) returns bigint[] language sql stable as $$
  select array(select unnest(k.job_ids) from job_key k where k.key = of_key and (of_task is null or k.task = of_task))
$$;

-- Where a job's row is. Each update in an open transaction leaves a version that later lookups must
-- pass. The newest tends to lie last, so this reads the index backwards, which "=" wouldn't allow.
create or replace function job_address(job_id bigint) returns tid language plpgsql stable as $$
begin
  return (select j.ctid from job j where j.id between job_id and job_id order by j.id desc limit 1);
end $$;

-- Producers that take turns with a key keep its job locked all the time, and a worker, which skips
-- locked rows, would never get it. So a worker notes the jobs that it skipped. For the next second,
-- producers treat such a job as running once it is due, and give it a successor.
create or replace function note_wanted(ids bigint[]) returns void language plpgsql as $$
begin
  if cardinality(ids) > 0 then
    insert into job_wanted (id, until)
    select j.id, clock_timestamp() + interval '1 second' from job j
    where j.id = any (ids) and j.key is not null and not is_wanted(j.id, clock_timestamp() + interval '0.5 seconds')
    on conflict do nothing;
  end if;
end $$;

create or replace function is_wanted(job_id bigint, at timestamptz) returns boolean language plpgsql stable as $$
begin
  return exists (select from job_wanted w where w.id = job_id and w.until > at);
end $$;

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
             (select max(u.id) from unnest(held.job_ids) u (id), lateral (
                select from job j where j.ctid = job_address(u.id) and j.finished_at is null and j.verdict is null offset 0) j)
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
      elsif holder is not null then
        old := null;
        if slot is null and may_replace then
          select * into old from job j
          where j.ctid = job_address(holder) and j.lease is null and j.finished_at is null
            and not (case when options[i] ->> 'mode' = 'throttle' and j.attempts = 0 then j.run_at
                          else requested_run_at(options[i], now) end <= now and is_wanted(holder, clock_timestamp()))
          for no key update skip locked;
        end if;
        -- New parents for a job that has children could close a cycle, so that job is left alone.
        if options[i] ? 'parents' and (has_or_inherits_children(holder, known) or
            coalesce((named -> holder::text)::integer, 0) > (options[i] -> 'parents' ? holder::text)::integer) then
          slot := null;
        elsif slot is not null then
          earlier := options[slot] || jsonb_build_object('at', requested_run_at(options[slot], now));
          earlier_payload := payloads[slot];
          if earlier -> 'lane' is distinct from options[i] -> 'lane' or (earlier ->> 'at')::timestamptz > now then
            places[slot] := places[i];
          end if;
        elsif old.id is not null then
          slot := i;
          replacing[i] := k.task;
          earlier_payload := old.payload;
          earlier := jsonb_strip_nulls(jsonb_build_object(
            'at', case when old.attempts = 0 then old.run_at end,
            'waits', (select true from edge e where e.child = holder limit 1)));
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
            options[slot] := jsonb_set(options[slot], '{parents}', (
              select coalesce(jsonb_object_agg(p.key, p.value), '{}') from jsonb_each(options[slot] -> 'parents') p
              where not exists (select from edge_between(p.key::bigint, holder) offset 0)));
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
call pin_plans('match_keys');

-- Overwrites waiting jobs, which the caller has locked. One that stays in its lane keeps its
-- place, unless it is put off.
--
-- A change of due_at adds index entries, which takes a check of every version of the row. So a job
-- that one transaction replaces again and again keeps its due_at while that is at most "slack" late.
create or replace function replace_jobs(
  ids bigint[], places bigint[], tasks text[], payloads json[], options jsonb[], now timestamptz)
returns void language plpgsql security definer set search_path from current as $$
declare
  replaced bigint[];
  left_lanes text[];
  slack interval := least((now - transaction_timestamp()) / 16, '100 milliseconds');
  turns turn[];
begin
  with changed as (
    update job j
    set state = r.state, lane_place = r.lane_place, run_at = r.run_at,
        due_at = case when j.state = 'ready' and r.state = 'ready' then j.due_at
                      when r.state = 'ready' or age(j.xmin) > 0 then greatest(r.run_at, now)
                      when j.due_at - greatest(r.run_at, now) between '0' and slack then j.due_at
                      else greatest(r.run_at, now) + slack end,
        created_at = greatest(now, j.created_at + interval '1 microsecond'), -- a new payload gets a new JobInfo.UID
        payload = r.payload, size = octet_length(r.payload::text), priority = r.priority,
        max_attempts = r.max_attempts, meta = r.meta, lane = r.lane, group_name = r.group_name, tick = r.tick,
        parents = coalesce(j.parents + r.parents, j.parents, r.parents), attempts = 0, crashes = 0, errors = null
    from (
      select r.*, old.ctid as tid, old.lane as old_lane, p.lane_place,
             case when r.waits then 'blocked' else waiting_state(r.run_at, r.lane, p.lane_place, now) end as state
      from requested_jobs(ids, places, tasks, payloads, options, now) r,
           lateral (select o.ctid, o.lane, o.lane_place, o.run_at from job o where o.ctid = job_address(r.id) offset 0) old,
           lateral (select case when r.waits or r.lane is null then null
                                when r.run_at > now then
                                  case when (r.lane, r.run_at) = (old.lane, old.run_at) then old.lane_place end
                                when r.lane = old.lane then coalesce(old.lane_place, r.place)
                                else r.place end) p (lane_place)
      offset 0
    ) r
    where j.ctid = r.tid
    returning j.id, r.old_lane, turn_for(j) as turn
  )
  select array_agg(c.id), array_agg(c.old_lane) filter (where c.old_lane is not null),
         array_agg(c.turn) filter (where c.turn is distinct from null)
  into replaced, left_lanes, turns from changed c;
  perform add_turns(turns);
  delete from step s where s.job_id = any (replaced);
  perform add_markers(true, lanes => left_lanes);
end $$;
call pin_plans('replace_jobs');

create or replace function fits_a_payload(payload json) returns boolean language plpgsql as $$
begin
  perform octet_length(payload::text)::payload_size;
  return true;
exception when check_violation then
  return false;
end $$;

-- A key's successor takes over from a job that is neither running nor finished; free_children then
-- hands it that job's children. Where it can't, both run. Returns false if it should be tried again.
create or replace function supersede(older_id bigint, newer_id bigint, appends boolean) returns boolean language plpgsql as $$
declare
  locked bigint[];
  older job;
  newer job;
  joined json;
begin
  if is_wanted(older_id, clock_timestamp()) and exists (select from job j where j.id = older_id and j.attempts = 0) then
    return false; -- it is about to be claimed
  end if;
  locked := array(select j.id from job j where j.id in (older_id, newer_id) for no key update skip locked);
  if cardinality(locked) < 2 then
    perform note_wanted(array[newer_id]) from job j
    where j.id = older_id and locked = array[older_id] and j.due_at > clock_timestamp(); -- or else the older one just runs
    return false;
  end if;
  select * into older from job j where j.id = older_id and j.lease is null and j.finished_at is null;
  select * into newer from job j where j.id = newer_id and j.finished_at is null;
  joined := case when appends then append_payload(older.payload, newer.payload) end;
  if older.id is null or newer.id is null or (appends and not fits_a_payload(joined))
     or exists (select from edge e where e.child = older_id and e.kind like 'after%') then -- its parents still count
    return true;
  elsif exists (select from edge e, lateral (select from job p where p.id = e.parent and p.replaced_by = older_id offset 0) p
                where e.child = older_id) then
    return false; -- it is still inheriting children itself
  elsif not can_hand_over(older_id, newer_id) and blocks_a_job(older_id) then
    return true;
  end if;
  update job j set payload = joined, size = octet_length(joined::text), created_at = clock_timestamp()
  where j.id = newer_id and appends;
  perform cancel_jobs(array[older_id]);
  update job j
  set errors = with_error(j.errors, j.attempts, format('replaced by job %s, which has the same key', newer_id)),
      replaced_by = newer_id, due_at = clock_timestamp() + interval '1 day'
  where j.id = older_id;
  return true;
end $$;

-- The successors of those jobs that are neither running nor finished. They are found by the key,
-- since a job may have a million other edges.
create or replace function successors(ids bigint[]) returns setof edge language sql stable as $$
  select e.* from job j,
    lateral (select unnest(k.job_ids) from job_key k where k.key = j.key and k.task = j.task offset 0) k (id),
    edge_between(j.id, k.id) e
  where j.id = any (ids) and j.key is not null and j.lease is null and j.finished_at is null and e.kind in ('replaces', 'appends')
$$;

-- Returns those of the jobs that have a successor which could not take over yet.
create or replace function supersede_all(ids bigint[]) returns bigint[] language sql as $$
  select array(
    select s.parent from (select distinct * from successors(ids) order by 1, 2 offset 0) s
    where not supersede(s.parent, s.child, s.kind = 'appends'))
$$;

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
    perform add_markers(false, keys => later.keys, key_tasks => later.tasks, delay => later.delay);
  end loop;
end $$;
