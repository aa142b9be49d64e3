-- Markers. Whoever changes something that a lane, a child or a key depends on leaves one, and a
-- worker does the rest after the commit. So nobody else has to lock those.

-- Leaves markers of a bounded size. With "wakes" it wakes workers at the commit, even if the lists are empty.
create or replace function add_markers(
  wakes boolean, lanes text[] default null, parents bigint[] default null,
  keys text[] default null, key_tasks text[] default null, delay interval default '0')
returns void language plpgsql as $$
declare
  page constant integer := 5000;
  weight integer := greatest(cardinality(lanes), cardinality(parents), cardinality(keys), 0);
begin
  if weight > page then
    insert into marker (due_at, rings, weight, lanes, parents, keys, key_tasks)
    select clock_timestamp() + delay, wakes, count(*),
           array_agg(u.lane) filter (where u.lane is not null),
           array_agg(u.parent) filter (where u.parent is not null),
           array_agg(u.key) filter (where u.key is not null),
           array_agg(u.task) filter (where u.key is not null)
    from unnest(lanes, parents, keys, key_tasks) with ordinality u (lane, parent, key, task, n)
    group by u.n / page;
  elsif weight > 0 or wakes then
    insert into marker (due_at, rings, weight, lanes, parents, keys, key_tasks)
    values (clock_timestamp() + delay, wakes, weight, lanes, parents, keys, key_tasks);
  end if;
end $$;

-- What follows when jobs leave a worker or the table: the steps of those deleted go, and lanes,
-- children and keys get a marker. It must run after the statement that changed the jobs, or it
-- could miss a child that free_children has already checked. Returns whether it left a marker.
create or replace function clean_up_after(
  outside_worker boolean, ids bigint[], deleted bigint[], lanes text[], keys text[], key_tasks text[])
returns boolean language plpgsql as $$
declare
  lowest bigint;
  highest bigint;
  parents bigint[];
begin
  -- Most jobs have neither steps nor children, which one probe over their range of ids shows.
  select min(u.id), max(u.id) into lowest, highest from (select unnest(ids)) u (id);
  if exists (select from step s where s.job_id between lowest and highest) then
    delete from step s where s.job_id = any (deleted);
  end if;
  -- A change made outside a worker may overlap the commit of a child that it can't yet see.
  if outside_worker or exists (select from edge e where e.parent between lowest and highest) then
    parents := ids;
  end if;
  if num_nonnulls(lanes, parents, keys) = 0 then
    return false;
  end if;
  perform add_markers(outside_worker, lanes, parents, keys, key_tasks);
  return true;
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
  children record;
  rejoined text[];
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
    children := free_children(parents);
    rejoined := children.lanes;
    lanes := lanes || rejoined;
    perform add_markers(false, parents => children.again, delay => retry);
  end if;
  if cardinality(lanes) > 0 then
    perform add_markers(false, lanes => give_lanes(lanes, rejoined), delay => retry);
  end if;
  if cardinality(keys) > 0 then
    perform drop_keys(keys, key_tasks);
  end if;
  return consumed;
end $$;
call pin_plans('advance');

-- Does the same as advance, and also returns woken_task.
create or replace function advance_and_tell(floor timestamptz, out markers integer, out woken text)
language plpgsql security definer set search_path from current as $$
begin
  markers := advance(floor);
  woken := woken_task();
end $$;
