-- Jobs that wait for other jobs.

-- Whether no other transaction is writing a job with one of these ids. No query can see such a row,
-- but an insert of the same id waits for it. So this inserts, briefly waits, and rolls back. The
-- advisory lock, which goes with the rollback, keeps callers from mistaking each other for such a writer.
-- A false answer may also come from an unrelated wait, and null from a row that is newer than the snapshot.
create or replace function nobody_writes(ids bigint[]) returns boolean language plpgsql set lock_timeout = 0 as $$
begin
  perform pg_advisory_xact_lock(hashtext(current_schema()), hashtext('nobody_writes'));
  set local lock_timeout = '5ms';
  insert into job (id, due_at, created_at, state, size, task, payload)
  select unnest(ids), 'infinity', 'infinity', 'canceled', 0, '', '{}' on conflict do nothing;
  raise sqlstate 'PW001';
exception
  when sqlstate 'PW001' then return true;
  when lock_not_available then return false;
  when serialization_failure then return null;
end $$;

-- Returns one of these jobs that another transaction has enqueued and not yet committed, if there is any.
create or replace function uncommitted_job(ids bigint[]) returns bigint language plpgsql as $$
declare
  half integer := cardinality(ids) / 2;
  patience interval := least(nullif(current_setting('lock_timeout')::interval, '0'), '250 milliseconds');
  give_up_at timestamptz;
begin
  if half > 0 then
    return case when half > 500 or nobody_writes(ids) is not true
      then coalesce(uncommitted_job(ids[:half]), uncommitted_job(ids[half + 1:])) end;
  end if;
  while cardinality(ids) = 1 and nobody_writes(ids) is false and not exists (select from job j where j.id = ids[1]) loop
    if clock_timestamp() > give_up_at then
      return ids[1];
    end if;
    give_up_at := coalesce(give_up_at, clock_timestamp() + patience);
  end loop;
  return null;
end $$;

-- Refuses new jobs that name a parent which was never enqueued, or is in another open transaction.
-- Either would pass for one that has succeeded. See enqueue for no_raise.
create or replace function check_parents(ids bigint[], options jsonb[]) returns bigint language plpgsql as $$
declare
  parents bigint[];
  unissued bigint;
  bad bigint;
begin
  select array_agg(distinct p.id), min(p.id) filter (where p.id >= p.child) into parents, unissued
  from (select u.id, jsonb_object_keys(u.o -> 'parents')::bigint from (select unnest(ids), unnest(options)) u (id, o)) p (child, id);
  -- Under SERIALIZABLE this read would conflict with every transaction that enqueues.
  if unissued is null and current_setting('transaction_isolation') <> 'serializable' then
    parents := array(select p.id from unnest(parents) p (id) where not exists (select from job j where j.id = p.id offset 0));
  end if;
  bad := coalesce(unissued, case when cardinality(parents) > 0 then uncommitted_job(parents) end);
  if bad is null or exists (select from unnest(options) o where o ? 'no_raise') then
    return bad;
  elsif unissued is not null then
    raise invalid_parameter_value using message = format('pgwork: parent %s was never enqueued', bad);
  end if;
  -- A worker takes this code as a reason to come back.
  raise lock_not_available using message = format('pgwork: the transaction of parent %s has yet to commit', bad);
end $$;
call pin_plans('check_parents');

-- A parent that is gone counts as succeeded, so one that hasn't must stay while a job waits for it.
create or replace function blocks_a_job(job_id bigint) returns boolean language sql stable as $$
  select exists (
    select from edge e, lateral (select from job c where c.id = e.child and c.finished_at is null offset 0) c
    where e.parent = job_id and e.kind like 'after%')
$$;

-- The same, or whether it has yet to inherit children from one of the jobs that had its key.
create or replace function has_or_inherits_children(job_id bigint, of_its_key bigint[]) returns boolean language sql stable as $$
  select blocks_a_job(job_id) or exists (
    select from job j where j.id = any (array_remove(of_its_key, job_id)) and case when j.replaced_by = job_id then blocks_a_job(j.id) end)
$$;

-- It is written so that the planner can't choose edge_child, which may lead to a million rows.
create or replace function edge_between(parent_id bigint, child_id bigint) returns setof edge language sql stable as $$
  select * from (
    select * from edge e where (e.parent, e.child) >= (parent_id, child_id) and e.parent <= parent_id
    order by e.parent, e.child limit 1
  ) e where e.child = child_id
$$;

-- Whether a job's children can wait for its successor instead. They can't if that has other
-- parents, since it may be waiting for one of them.
create or replace function can_hand_over(older_id bigint, newer_id bigint) returns boolean language sql stable as $$
  select not exists (
    select from edge e where e.child = newer_id and (e.parent <> older_id or e.kind like 'after%') offset 0)
$$;

-- An edge changes only under its child's lock. This takes those locks, and returns the jobs that someone else has.
create or replace function lock_children(ids bigint[]) returns bigint[] language sql as $$
  select array(select j.id from job j where j.id = any (ids)
               except select * from (select j.id from job j where j.id = any (ids) for no key update skip locked) l)
$$;

-- Moves up to "page" of a job's children to its successor, and returns how many. It passes over those that are locked.
create or replace function move_children(older_id bigint, newer_id bigint, page integer, out moved integer) language plpgsql as $$
declare
  edges tid[];
  children bigint[];
  locked bigint[];
begin
  select array_agg(e.tid), array_agg(e.child) into edges, children
  from (select e.ctid as tid, e.child from edge e where e.parent = older_id and e.kind like 'after%' limit page) e;
  locked := lock_children(children);
  with gone as (
    delete from edge e where e.ctid = any (edges) and (e.child in (select unnest(locked))) is not true returning e.child, e.kind
  ), added as (
    insert into edge (parent, child, kind) select newer_id, g.child, g.kind from gone g on conflict do nothing
  )
  select count(*) into moved from gone;
end $$;

-- Removes the edges of parents that are done, and frees the children that have none left. Returns
-- the lanes that those joined, and the parents to check again because something was locked.
create or replace function free_children(parent_ids bigint[], out freed integer, out lanes text[], out again bigint[])
language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
  page constant integer := 5000;
  takeovers constant integer := 100;
  room integer := page;
  moved integer;
  with_successors bigint[];
  continuing bigint[];
  edges tid[];
  edge_parents bigint[];
  edge_children bigint[];
  endings text[];
  locked bigint[];
  waiting bigint[]; -- parents whose own end will leave a marker
  present bigint[]; -- the others that exist
  replaced record;
  tasks text[];
  turns turn[];
begin
  select array_agg(p.id) filter (where p.waits), array_agg(p.id) filter (where not p.waits) into waiting, present
  from (select j.id, num_nonnulls(j.lease, j.finished_at, j.key) = 0 as waits from job j where j.id = any (parent_ids)) p;
  if waiting is not null then
    parent_ids := array(select p.id from unnest(parent_ids) p (id) where p.id not in (select unnest(waiting)));
  end if;

  -- A parent that is being settled right now can't see edges that committed since, nor can its end
  -- be seen here. So one that is locked is checked again.
  again := array(
    select j.id from job j where j.id = any (present) and j.lease is not null
    except
    select * from (select j.id from job j where j.id = any (present) and j.lease is not null for key share skip locked) l);

  -- A takeover costs as much as dozens of edges. The order keeps those that are locked from barring the rest.
  with_successors := array(select s.parent from successors(present) s group by 1 order by random());
  again := again || supersede_all(with_successors[:takeovers]) || with_successors[takeovers + 1:];

  -- A job that was replaced keeps its edges until all its children have moved, so its successor waits too.
  for replaced in
    select j.id, j.replaced_by from job j
    where j.id = any (present) and case when j.replaced_by is not null then
      exists (select from edge e where e.parent = j.id and e.kind like 'after%' offset 0) and can_hand_over(j.id, j.replaced_by) end
    order by random()
  loop
    moved := case when room > 0 then move_children(replaced.id, replaced.replaced_by, room) else 0 end;
    room := room - moved - page / takeovers;
    if moved > 0 then
      continuing := continuing || replaced.id || replaced.replaced_by;
    else
      again := again || replaced.id;
    end if;
    parent_ids := array_remove(parent_ids, replaced.id);
  end loop;
  if continuing is not null then
    perform add_markers(false, parents => continuing);
  end if;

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
    perform add_markers(false, parents => parent_ids);
  end if;

  locked := lock_children(edge_children);
  if cardinality(locked) > 0 then
    again := again || array(
      select distinct u.parent from unnest(edge_parents, edge_children) u (parent, child) where (u.child in (select unnest(locked))) is true);
    perform note_wanted(array(select c.id from unnest(locked) c (id) where not exists ( -- those that would be free now
      select from edge e where e.child = c.id and (e.ctid in (select unnest(edges))) is not true offset 0)));
  end if;
  delete from edge e where e.ctid = any (edges) and (e.child in (select unnest(locked))) is not true;

  update job j
  set parents_dead = coalesce(j.parents_dead, 0) + t.dead, parents_canceled = coalesce(j.parents_canceled, 0) + t.canceled
  from (
    select (select c.ctid from job c where c.id = u.child) as tid,
           count(*) filter (where u.ending = 'dead') as dead, count(*) filter (where u.ending = 'canceled') as canceled
    from unnest(edge_children, endings) u (child, ending)
    where u.ending <> 'succeeded' and (u.child in (select unnest(locked))) is not true
    group by u.child
  ) t
  where j.ctid = t.tid;

  with changed as (
    update job j
    set state = waiting_state(j.run_at, j.lane, null, now), due_at = greatest(j.run_at, now),
        lane_place = case when j.lane is not null and j.run_at <= now then j.id end
    where j.id = any (array(select unnest(edge_children) except select unnest(locked))) and j.state::text = 'blocked'
      and j.lane_place is null and not exists (select from edge e where e.child = j.id offset 0)
    returning j.lane, j.task, turn_for(j) as turn
  )
  select count(*), array_agg(c.lane) filter (where c.lane is not null), array_agg(c.task),
         array_agg(c.turn) filter (where c.turn is distinct from null)
  into freed, lanes, tasks, turns from changed c;
  perform announce(tasks, turns);
end $$;
