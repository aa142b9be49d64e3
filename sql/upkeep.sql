-- What falls due with time: delayed jobs, expired leases and kept rows.

-- Makes scheduled jobs that have fallen due ready, and returns how many. It takes a page of the oldest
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
  perform add_markers(promoted > 0, lanes);
  return promoted;
end $$;
call pin_plans('promote');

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
  perform add_markers(rescued > 0);
  return rescued;
end $$;
call pin_plans('rescue');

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
    perform clean_up_after(false, deleted, deleted, null, null, null);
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
call pin_plans('sweep');
