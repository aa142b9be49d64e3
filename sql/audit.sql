-- Audits. Turns and usage are derived from the jobs. These walks compare them with the jobs, a page at
-- a time, and mend what differs. They also make them in the first place, for the jobs of an older schema.

insert into audit (name)
select n from unnest('{streams,turns,usage}'::text[]) n where not exists (select from audit a where a.name = n);

-- Gives a turn to each stream whose first job none covers, for a page of streams after the audit's position.
create or replace function audit_streams(inout progress audit, page integer, out mended boolean) language plpgsql as $$
declare
  last record;
begin
  with recursive stream (task, priority, group_name, n) as (
    select progress.task collate "C", progress.priority, progress.group_name collate "C", 0
    union all
    select j.task, j.priority, j.group_name, s.n + 1 from stream s, lateral (
      select j.task, j.priority, j.group_name from job j
      where j.state = 'ready' and (j.task, j.priority, j.group_name) > (s.task, s.priority, s.group_name)
      order by j.task, j.priority, j.group_name limit 1
    ) j
    where s.n < page
  ), uncovered as (
    select s.task, head.turn from stream s, lateral (
      select j.due_at, j.id, turn_for(j) as turn from job j
      where j.state = 'ready' and j.lease is null and j.task = s.task and j.priority = s.priority and j.group_name = s.group_name
        and s.n > 0 and s.group_name <> ''
      order by j.due_at, j.id limit 1
    ) head
    where (select true from turn t
           where t.group_name = s.group_name and t.task || '' = s.task and t.priority + 0 = s.priority
             and (t.from_due_at, t.from_id) <= (head.due_at, head.id)
           order by t.due_at desc limit 1) is null
  )
  select s.task, s.priority, s.group_name, u.tasks, u.turns into last
  from (select array_agg(u.task) as tasks, array_agg(u.turn) as turns from uncovered u) u
  left join stream s on s.n = page;
  perform announce(last.tasks, last.turns);
  mended := last.tasks is not null;
  progress.task := coalesce(last.task, '');
  progress.priority := coalesce(last.priority, 0);
  progress.group_name := coalesce(last.group_name, '');
end $$;

-- Merges turns that stand twice, and removes those of empty streams, for a page of turns.
create or replace function audit_turns(inout progress audit, page integer, out mended boolean) language plpgsql as $$
declare
  now timestamptz := clock_timestamp();
  listed record;
begin
  with stream as (
    select t.task, t.priority, t.group_name, count(*) as turns, min(t.due_at) as due_at,
           min(t.from_due_at) as from_due_at, min(t.from_id) as from_id
    from (select * from turn t where t.group_name > progress.group_name order by t.group_name, t.due_at limit page) t
    group by 1, 2, 3
  )
  select case when sum(s.turns) = page then max(s.group_name) else '' end as last_group,
         array_agg(s.task) as tasks, array_agg(s.priority) as priorities, array_agg(s.group_name) as groups,
         array_agg(s.due_at) as sinces,
         -- A job's end may be passing over the locked row, so the merged turn is due at once.
         array_agg(case when s.turns > 1 or (
           select true from job j
           where j.state = 'ready' and j.lease is null and j.task = s.task and j.priority = s.priority
             and j.group_name = s.group_name and (j.due_at, j.id) >= (s.from_due_at, s.from_id)
           order by j.due_at, j.id limit 1) is null then least(s.due_at, now) end) as due_ats
  into listed from stream s;
  mended := coalesce(cardinality(array_remove(listed.due_ats, null)) > 0, false);
  if mended then
    perform replace_turns(listed.tasks, listed.priorities, listed.groups, listed.sinces, listed.due_ats);
    perform announce(listed.tasks, null); -- a claim may have passed over the locked rows
  end if;
  progress.group_name := listed.last_group;
end $$;

-- Runs the audits that are due, and returns whether one should go on at once: it found something to
-- mend, and has more to read. Otherwise each takes a hundredth of one worker's time at most.
create or replace function run_audits() returns boolean language plpgsql as $$
declare
  page constant integer := 2000;
  progress audit;
  started timestamptz;
  walked record;
  hurry boolean;
  any_hurry boolean := false;
begin
  for progress in select * from audit a where a.due_at <= clock_timestamp() order by a.name for update skip locked loop
    started := clock_timestamp();
    hurry := false;
    if progress.name = 'usage' then
      perform recount_usage(false);
    else
      if progress.name = 'streams' then
        walked := audit_streams(progress, page);
      else
        walked := audit_turns(progress, page);
      end if;
      progress := walked.progress;
      hurry := walked.mended and progress.task || progress.group_name <> '';
    end if;
    update audit a
    set task = progress.task, priority = progress.priority, group_name = progress.group_name,
        due_at = started + case when hurry then '0' else greatest('1 second', 100 * (clock_timestamp() - started)) end
    where a.name = progress.name;
    any_hurry := any_hurry or hurry;
  end loop;
  return any_hurry;
end $$;
