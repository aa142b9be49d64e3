-- Finding work. A level is the ready jobs of one task and priority: a stream with no group, which
-- is read from the job table, and the streams of groups, which are read from their turns.

-- Lists the levels of these tasks, best first, until "max_levels" of each have shown work, and about
-- "max_turns" turns that are due in them. Work worse than "horizon" may have been left out.
--
-- The worker's cursors spare it the rows that it has passed before. They are sorted by task and priority,
-- and a task's end at its entry in "cursor_ends". With "newest_too" it also lists the latest turns.
--
-- It also says when each task's first delayed job falls due, and when other upkeep does, ignoring
-- what fell due before "floor".
--
-- If the guessed level's stream with no group is all the work there is, and no upkeep is due, it leaves
-- that stream's first job in two settings, for a claim in the same transaction.
create or replace function look_for_work(
  tasks text[], cursor_ends integer[], cursor_priorities integer[],
  job_cursor_ats timestamptz[], job_cursor_ids bigint[], turn_cursor_ats timestamptz[], turn_cursor_ids bigint[],
  max_levels integer, max_turns integer, newest_too boolean, own_schedules text[], floor timestamptz,
  guessed_task text, guessed_priority integer,
  out level_tasks text[], out level_priorities integer[], out head_ats timestamptz[], out head_ids bigint[],
  out first_turn_ats timestamptz[], out first_turn_ids bigint[],
  out stream_tasks text[], out stream_priorities integer[], out stream_groups text[],
  out turn_ats timestamptz[], out from_ats timestamptz[], out from_ids bigint[], out are_newest boolean[], out horizon integer,
  out job_dues timestamptz[], out marker_due timestamptz, out schedule_due timestamptz, out limits_changed boolean,
  out guessed boolean, out now timestamptz, out cost_ns bigint)
language plpgsql stable security definer set search_path from current as $$
declare
  none constant bigint := 2147483648; -- worse than any priority
  levels_with_turns integer;
  share integer;
  heads integer;
  guessed_at timestamptz;
  guessed_id bigint;
begin
  now := clock_timestamp();
  with recursive level (task, priority, next_cursor, last_cursor, head_at, head_id, turn_at, turn_id, with_work) as (
    select t.task, -none - 1, coalesce(cursor_ends[t.n - 1], 0) + 1, cursor_ends[t.n],
           null::timestamptz, null::bigint, null::timestamptz, null::bigint, 0
    from unnest(tasks) with ordinality t (task, n)
    union all
    select l.task, p.priority, l.next_cursor + (c.n is not null)::integer, l.last_cursor, head.due_at, head.id, first.due_at, first.id,
           l.with_work + (head.id is not null or first.due_at <= now is true)::integer
    from level l
    cross join lateral (select case when l.next_cursor <= l.last_cursor then cursor_priorities[l.next_cursor] else none end)
      known (priority)
    cross join lateral (select coalesce((
      select j.priority from job j where j.state = 'ready' and j.task = l.task and j.priority > l.priority and j.priority < known.priority
      order by j.priority limit 1), known.priority) offset 0) p (priority)
    cross join lateral (select case when p.priority = known.priority then l.next_cursor end) c (n)
    left join lateral (
      select j.due_at, j.id from job j
      where p.priority < none and j.state = 'ready' and j.lease is null and j.task = l.task and j.priority = p.priority
        and j.group_name = '' and (j.due_at, j.id) >= (coalesce(job_cursor_ats[c.n], '-infinity'), coalesce(job_cursor_ids[c.n], 0))
      order by j.due_at, j.id limit 1) head on true
    left join lateral (
      select t.due_at, t.id from turn t
      where p.priority < none and t.task = l.task and t.priority = p.priority
        and (t.due_at, t.id) >= (coalesce(turn_cursor_ats[c.n], '-infinity'), coalesce(turn_cursor_ids[c.n], 0))
      order by t.due_at, t.id limit 1) first on true
    where l.with_work < max_levels and p.priority < none
  )
  select array_agg(l.task), array_agg(l.priority), array_agg(l.head_at), array_agg(l.head_id), array_agg(l.turn_at), array_agg(l.turn_id),
         min(l.priority) filter (where l.with_work = max_levels), count(*) filter (where l.turn_at <= now),
         (select array_agg((select j.due_at from job j where j.state = 'scheduled' and j.task = t.task and j.due_at >= floor
                            order by j.due_at limit 1)) from unnest(tasks) t (task)),
         (select m.due_at from marker m where m.due_at >= floor order by m.due_at limit 1),
         least((select c.next_at from schedule c where not c.declared and c.next_at >= floor order by c.next_at limit 1),
               (select min(c.next_at) from schedule c where c.name = any (own_schedules))),
         exists (select from limit_change), count(l.head_id), min(l.head_at),
         min(l.head_id) filter (where l.task = guessed_task and l.priority = guessed_priority)
  into level_tasks, level_priorities, head_ats, head_ids, first_turn_ats, first_turn_ids, horizon, levels_with_turns,
       job_dues, marker_due, schedule_due, limits_changed, heads, guessed_at, guessed_id
  from level l where l.priority >= -none;

  guessed := case when heads = 1 and guessed_id is not null and levels_with_turns = 0 and not limits_changed
                       and (now >= any (job_dues || marker_due || schedule_due)) is not true
                  then set_config('pgwork_guess.due_at', guessed_at::text, true) || set_config('pgwork_guess.id', guessed_id::text, true)
             end is not null;

  if levels_with_turns > 0 then
    share := greatest(4, max_turns / levels_with_turns);
    with listed as (
      select l.priority, t.*
      from (select unnest(level_tasks), unnest(level_priorities), unnest(first_turn_ats), unnest(first_turn_ids))
           l (task, priority, due_at, id),
      lateral (
        select *, row_number() over () = share as cut from (
          select t.group_name, t.due_at, t.id, false as newest from turn t
          where t.task = l.task and t.priority = l.priority and (t.due_at, t.id) >= (l.due_at, l.id) and t.due_at <= now
          order by t.due_at, t.id limit share) t
        union all
        (select t.group_name, l.due_at, t.id, true, false from turn t
         where newest_too and t.task = l.task and t.priority = l.priority and t.due_at between l.due_at and now
         order by t.due_at desc, t.id desc limit 4)
      ) t
      where l.due_at <= now
    )
    -- A group's turn is for all of its streams at that priority, and a stream may have several rows.
    select array_agg(s.task), array_agg(g.priority), array_agg(g.group_name), array_agg(g.due_at),
           array_agg(s.from_due_at), array_agg(s.from_id), array_agg(g.newest), least(horizon, min(g.priority) filter (where g.cut))
    into stream_tasks, stream_priorities, stream_groups, turn_ats, from_ats, from_ids, are_newest, horizon
    from (select t.priority, t.group_name, min(t.due_at) as due_at, bool_or(t.newest) as newest, bool_or(t.cut) as cut
          from listed t group by 1, 2 order by 1, 3, min(t.id)) g,
    lateral (
      select t.task, min(t.from_due_at) as from_due_at, min(t.from_id) as from_id
      from (select t.task, t.from_due_at, t.from_id from turn t
            where t.group_name = g.group_name and t.due_at >= g.due_at and t.priority + 0 = g.priority and t.task || '' = any (tasks)
            order by t.due_at limit 10000) t
      group by 1
    ) s;
  end if;
  cost_ns := date_part('epoch', clock_timestamp() - now) * 1e9;
end $$;
call pin_plans('look_for_work');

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
call pin_plans('peek');
