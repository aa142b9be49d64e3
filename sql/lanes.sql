-- Lanes. A job in a lane is blocked until it has the lowest lane_place. It then becomes the head, and
-- gets a place of zero or less, which it keeps through retries until it ends.
--
-- An old snapshot keeps every place that a lane has ever had in the index. Where those pile up, a
-- row in lane_cursor says which part to skip. Unlike a stream's cursor it must never skip a live job.

-- Moves the cursors of these lanes up to their live jobs.
--
-- A transaction that is still open may commit a job with an earlier place than any seen here. So each
-- cursor notes the last place that had been issued, and a transaction id that was issued after that.
-- Whoever holds a place got their id before it, so once all older ids have ended, no place up to it can appear.
create or replace function move_lane_cursors(lanes text[]) returns void language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
  last_place bigint := nextval('job_id');
  oldest_open xid := pg_snapshot_xmin(pg_current_snapshot())::xid;
begin
  with old as materialized (
    select l.lane, c.changed_at, coalesce(c.waiting_from, 1) as waiting_from, c.heads_until,
           case when age(c.xmin) > age(oldest_open) then c.issued_place + 1 else coalesce(c.waiting_from, 1) end as settled_before,
           c.ctid as tid
    from (select distinct unnest(lanes) collate "C") l (lane)
    left join lateral (select c.ctid, c.xmin, c.* from lane_cursor c where c.lane = l.lane order by c.changed_at desc limit 1) c on true
  ), gone as (
    delete from lane_cursor c where c.ctid = any (array(select o.tid from old o))
  )
  insert into lane_cursor (lane, changed_at, issued_place, heads_until, waiting_from)
  select o.lane, greatest(now, o.changed_at + interval '1 microsecond'), last_place,
         coalesce((select j.lane_place from job j where j.lane = o.lane and j.lane_place <= coalesce(o.heads_until, 0)
                   order by j.lane_place limit 1), -last_place),
         least(o.settled_before, (select j.lane_place from job j where j.lane = o.lane and j.lane_place >= o.waiting_from
                                  order by j.lane_place limit 1))
  from old o;
exception when unique_violation then -- having a handler gives the rows a new transaction id, as their xmin
  raise;
end $$;

-- Gives each idle lane to its first job. If that job is locked, the lane is looked at again: the
-- second is never taken. "rejoined" are lanes that a job has entered at an old place.
create or replace function give_lanes(lanes text[], rejoined text[], out again text[]) language plpgsql as $$
declare
  any_cursor boolean := exists (select from lane_cursor);
  entries_read bigint := pg_stat_get_xact_tuples_returned('job_lane'::regclass);
  -- Each head has a lower place than the last, so that a lane's live head comes first in the index.
  head_place bigint := -nextval('job_id');
  tasks text[];
  turns turn[];
  skipped bigint[];
begin
  if any_cursor then
    delete from lane_cursor c where c.lane = any (rejoined);
  end if;
  with first as (
    select f.*, c.heads_until
    from (select distinct unnest(lanes) collate "C") l (lane)
    left join lateral (select * from lane_cursor c where any_cursor and c.lane = l.lane order by c.changed_at desc limit 1) c on true,
    lateral (
      (select j.ctid as tid, j.id, j.lane, j.lane_place from job j
       where j.lane = l.lane and j.lane_place <= coalesce(c.heads_until, 9223372036854775807) order by j.lane_place limit 1)
      union all
      (select j.ctid, j.id, j.lane, j.lane_place from job j
       where c.lane is not null and j.lane = l.lane and j.lane_place >= c.waiting_from order by j.lane_place limit 1)
      limit 1
    ) f
    where f.lane_place > 0
  ), changed as (
    update job j
    set state = 'ready', lane_place = least(head_place, (select min(f.heads_until) from first f)), due_at = clock_timestamp()
    where j.ctid = any (array(
      select l.ctid from job l where l.ctid = any (array(select f.tid from first f)) for no key update skip locked))
    returning j.id, j.lane, j.task, turn_for(j) as turn
  )
  select array(select f.lane from first f except select c.lane from changed c),
         array(select f.id from first f except select c.id from changed c),
         array_agg(c.task), array_agg(c.turn) filter (where c.turn is distinct from null)
  into again, skipped, tasks, turns from changed c;
  perform note_wanted(skipped);
  perform announce(tasks, turns);
  if pg_stat_get_xact_tuples_returned('job_lane'::regclass) - entries_read > 30 * cardinality(lanes) then
    perform move_lane_cursors(lanes);
  end if;
end $$;

-- Removes a page of cursors that haven't moved for a minute, and returns whether there may be more.
-- Their lanes are checked once without them, in case a sequence has gone back.
create or replace function sweep_lane_cursors(page integer) returns boolean language plpgsql as $$
declare
  lanes text[];
begin
  with gone as (
    delete from lane_cursor c where c.ctid = any (array(
      select e.ctid from lane_cursor e where e.changed_at < now() - interval '1 minute' limit page for update skip locked))
    returning c.lane
  )
  select array_agg(g.lane) into lanes from gone g;
  perform add_markers(false, lanes);
  return coalesce(cardinality(lanes) = page, false);
end $$;
