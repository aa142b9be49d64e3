-- Lanes. A job in a lane is blocked until it has the lowest lane_place. It then gets place 0, which
-- it keeps through retries until it ends.

-- Gives each idle lane to its first job. If that job is locked, the lane is looked at again: the
-- second is never taken.
create or replace function move_lanes(lanes text[], out moved integer, out again text[]) language plpgsql as $$
declare
  tasks text[];
  turns turn[];
  skipped bigint[];
begin
  with head as (
    select h.* from (select distinct unnest(lanes) collate "C") l (lane), lateral (
      select j.ctid as tid, j.id, j.lane, j.lane_place from job j
      where j.lane = l.lane and j.lane_place is not null order by j.lane_place limit 1
    ) h
    where h.lane_place > 0
  ), changed as (
    update job j set state = 'ready', lane_place = 0, due_at = clock_timestamp()
    where j.ctid = any (array(
      select l.ctid from job l where l.ctid = any (array(select h.tid from head h)) for no key update skip locked))
    returning j.id, j.lane, j.task, turn_for(j) as turn
  )
  select count(*), array(select h.lane from head h except select c.lane from changed c),
         array(select h.id from head h except select c.id from changed c),
         array_agg(c.task), array_agg(c.turn) filter (where c.turn is distinct from null)
  into moved, again, skipped, tasks, turns from changed c;
  perform note_wanted(skipped);
  perform announce(tasks, turns);
end $$;
