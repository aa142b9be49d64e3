-- Turns. Every ready job that has a group is covered by a row of "turn" for its stream: one whose
-- position is at or before the job's. Whoever makes such a job ready adds one in the same
-- transaction, so producers lock nothing. A claim merges a stream's rows into one, at the back of the
-- line or, if the group is held, at the time when it may run. Until then nobody reads it.

-- The turn that a job needs, or null.
create or replace function turn_for(j job) returns turn language sql immutable as $$
  select case when j.group_name <> '' and j.state = 'ready' and j.lease is null
              then (j.due_at, j.id, j.due_at, j.id, j.priority, j.task, j.group_name)::turn end
$$;

-- Adds one turn for each stream among these, which come from turn_for.
create or replace function add_turns(turns turn[]) returns void language plpgsql as $$
begin
  if turns is not null then
    insert into turn (task, priority, group_name, due_at, from_due_at, from_id)
    select t.task, t.priority, t.group_name, clock_timestamp(), min(t.from_due_at), min(t.from_id)
    from unnest(turns) t where t.task is not null
    group by t.task, t.priority, t.group_name order by min(t.from_due_at), min(t.from_id);
  end if;
end $$;

-- For a worker that has made jobs of these tasks ready, or scheduled them.
create or replace function announce(tasks text[], turns turn[]) returns void language plpgsql as $$
begin
  if tasks is not null then
    perform add_turns(turns);
    perform wake_workers(case when tasks[1] = all (tasks) then tasks[1] end);
  end if;
end $$;

-- Replaces each stream's turns, from "since" on, by one that is due at the given time, or by none if
-- they cover no free job. One snapshot sees the turns and their jobs, so no job is left uncovered.
create or replace function replace_turns(
  tasks text[], priorities integer[], groups text[], sinces timestamptz[], due_ats timestamptz[])
returns void language plpgsql as $$
begin
  with stream as materialized (
    select s.*, old.*
    from (select unnest(tasks), unnest(priorities), unnest(groups), unnest(sinces), unnest(due_ats))
         s (task, priority, group_name, since, due_at),
    lateral (
      select array_agg(t.ctid) as tids, min(t.from_due_at) as from_due_at, min(t.from_id) as from_id
      from (select t.ctid, t.from_due_at, t.from_id from turn t
            where t.group_name = s.group_name and t.due_at >= s.since and t.task || '' = s.task and t.priority + 0 = s.priority
            limit 10000 for update skip locked) t
    ) old
    where s.due_at is not null
  ), gone as (
    delete from turn t where t.ctid = any (array(select unnest(s.tids) from stream s))
  )
  insert into turn (task, priority, group_name, due_at, from_due_at, from_id)
  select s.task, s.priority, s.group_name, s.due_at, head.due_at, head.id
  from stream s, lateral (
    select j.due_at, j.id from job j
    where j.state = 'ready' and j.lease is null and j.task = s.task and j.priority = s.priority
      and j.group_name = s.group_name and (j.due_at, j.id) >= (s.from_due_at, s.from_id)
    order by j.due_at, j.id limit 1
  ) head;
end $$;

-- Makes these groups' turns due, for claims to see whether the groups are still held.
create or replace function resume_turns(groups text[]) returns void language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
  tasks text[];
begin
  with resumed as (
    update turn t set due_at = now
    where t.ctid = any (array(
      select l.ctid from unnest(groups) g (name),
      lateral (select l.ctid from turn l where l.group_name = g.name and l.due_at > now for update skip locked) l))
    returning t.task
  )
  select array_agg(r.task) into tasks from resumed r;
  perform announce(tasks, null);
end $$;

-- Puts off a group's turns, which spares claims finding out that it is held.
create or replace function postpone_turns(of_group text, until timestamptz) returns void language sql as $$
  update turn t set due_at = until
  where t.ctid = any (array(
    select l.ctid from turn l where l.group_name = of_group and l.due_at < until limit 1000 for update skip locked))
$$;
