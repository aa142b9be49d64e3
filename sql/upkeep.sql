-- What falls due with time: delayed jobs, expired leases and kept rows.

-- Makes scheduled jobs that have fallen due ready, and returns how many. It takes a page of the oldest
-- and, if asked, a page of those more urgent than any of them, which reads the index of all that are due.
create or replace function promote(tasks text[], floor timestamptz, urgent_too boolean)
returns integer language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  promoted integer;
  lanes text[];
  woken text[];
  turns turn[];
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
    returning j.lane, j.task, turn_for(j) as turn
  )
  select count(*), array_agg(c.lane) filter (where c.lane is not null), array_agg(c.task),
         array_agg(c.turn) filter (where c.turn is distinct from null)
  into promoted, lanes, woken, turns from changed c;
  perform add_markers(false, lanes);
  perform announce(woken, turns);
  return promoted;
end $$;
call pin_plans('promote');

-- Logical replication copies rows but not sequences, so after a cut-over job_id is behind the table.
-- This moves it past all that refers to an id, and far enough that no producer has got there meanwhile.
create or replace function mend_job_ids() returns void language plpgsql as $$
begin
  if not try_lock('job ids') then
    return;
  elsif exists (select from job j where j.id > (select s.last_value - (not s.is_called)::integer from job_id s)) then
    perform setval('job_id', 1000000 + greatest(
      (select max(j.id) from job j), (select max(j.lane_place) from job j where j.lane_place is not null),
      (select max(u.id) from job_key k, unnest(k.job_ids) u (id))));
  end if;
end $$;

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
  perform mend_job_ids();
  for expired in
    select l.id, l.job_ids, l.revoked from lease l where l.expires_at < expired_before
    limit 1000 for update skip locked
  loop
    select cardinality(claimed.ids) as claimed, freed.pending into r
    from (select array_agg(j.id) as ids, array_agg(j.lease) as leases, array_agg('crashed'::text) as outcomes,
                 array_agg(coalesce((select t.keep from task t where t.name = j.task), '0')) as keeps
          from job j where j.id = any (expired.job_ids) and j.lease = expired.id) claimed,
         release_jobs(claimed.ids, claimed.leases, claimed.outcomes, keeps => claimed.keeps) freed;
    rescued := rescued + coalesce(r.claimed, 0) - coalesce(cardinality(r.pending), 0);
    if r.pending is null then
      delete from lease l where l.id = expired.id;
    elsif not expired.revoked then
      update lease l set revoked = true where l.id = expired.id;
    end if;
    exit when rescued > 50000;
  end loop;
  if rescued > 0 then
    perform recount_usage(true); -- not all of these jobs need have been counted
    perform wake_workers(null);
  end if;
  return rescued;
end $$;
call pin_plans('rescue');

-- Deletes finished jobs whose time is over, in pages of 250 jobs or a megabyte. Returns whether it
-- had to stop. It finds their tasks by stepping through the index, so no worker need declare them.
create or replace function sweep_jobs(now timestamptz, stop_at timestamptz) returns boolean language plpgsql as $$
declare
  head record; -- of one state and task: where its next page starts
  deleted bigint[];
begin
  for head in
    with recursive oldest (state, task, due_at, id) as (
      select s.state, '' collate "C", null::timestamptz, null::bigint from unnest('{succeeded,canceled}'::job_state[]) s (state)
      union all
      select o.state, next.* from oldest o, lateral (
        select j.task, j.due_at, j.id from job j where j.state <> 'ready' and j.state = o.state and j.task > o.task
        order by j.task, j.due_at, j.id limit 1) next
    )
    select * from oldest o where o.due_at <= now
  loop
    loop
      with expired as (
        select j.ctid as tid, j.id,
               j.size + coalesce(pg_column_size(j.result), 0) + coalesce(pg_column_size(j.errors), 0) + coalesce(pg_column_size(j.meta), 0)
               + (select coalesce(sum(pg_column_size(s.result) + 1000), 0) from step s where s.job_id = j.id) as bytes
        from job j
        where j.state <> 'ready' and j.state = head.state and j.task = head.task
          and (j.due_at, j.id) >= (head.due_at, head.id) and j.due_at <= now
          and (head.state = 'succeeded' or not blocks_a_job(j.id))
        order by j.due_at, j.id limit 250 for update skip locked
      ), gone as (
        delete from job j where j.ctid = any (array(
          select e.tid from (select e.tid, sum(e.bytes) over (rows unbounded preceding) - e.bytes as before from expired e) e
          where e.before < 1024 * 1024))
        returning j.id, j.due_at
      )
      select array(select id from gone), g.due_at, g.id into deleted, head.due_at, head.id
      from gone g order by g.due_at desc, g.id desc limit 1;
      exit when not found;
      perform clean_up_after(false, deleted, deleted, null, null, null);
      if clock_timestamp() > stop_at then
        return true;
      end if;
    end loop;
  end loop;
  return false;
end $$;

-- Removes what has expired, for about 25 ms, and returns whether more may be waiting. A worker's row
-- stays for a day, so that one that comes back from an outage keeps the time at which it started.
create or replace function sweep_expired()
returns boolean language plpgsql security definer set search_path from current as $$
declare
  now timestamptz := clock_timestamp();
  page constant integer := 2000;
  more boolean := sweep_jobs(now, now + interval '25 milliseconds');
begin
  with charges as (
    delete from charge c where c.ctid = any (array(
      select e.ctid from charge e where e.expires_at < now limit page for update skip locked)) returning 1
  ), holds as (
    delete from hold h where h.ctid = any (array(
      select e.ctid from hold e where e.until < now limit page for update skip locked)) returning 1
  ), wanted as (
    delete from job_wanted w where w.ctid = any (array(
      select e.ctid from job_wanted e where e.until < now limit page for update skip locked)) returning 1
  ), workers as (
    delete from worker w where w.ctid = any (array(
      select e.ctid from worker e where e.expires_at < now - interval '1 day' limit page for update skip locked)) returning 1
  ), minutes as (
    delete from activity a where a.ctid = any (array(
      select e.ctid from activity e where e.minute < now - interval '1 day' limit page for update skip locked)) returning 1
  )
  select more or count(*) >= page into more
  from (table charges union all table holds union all table wanted union all table workers union all table minutes) gone;
  more := sweep_lane_cursors(page) or more;
  return run_audits() or more;
end $$;
call pin_plans('sweep_expired');
