-- Fills an empty queue with bigqueue.jobs jobs of 20 tasks. As in a real one, the states lie in
-- runs, so that a scan in id order passes most of the table before it meets a ready job.
do $$
declare
  jobs constant bigint := current_setting('bigqueue.jobs');
  indexes constant text[] := array(
    select pg_get_indexdef(indexrelid) from pg_index where indrelid = 'job'::regclass and not indisprimary);
  held constant bigint := least(1000, jobs / 100);
  index text;
begin
  for index in select indexrelid::regclass from pg_index where indrelid = 'job'::regclass and not indisprimary loop
    execute 'drop index ' || index;
  end loop;

  insert into job (id, due_at, run_at, created_at, state, priority, attempts, size, task, group_name, payload,
                   lease, lane, lane_place, errors, finished_at)
  select id,
         case state when 'succeeded' then at + interval '30 days' when 'scheduled' then at + interval '2 days'
                    when 'ready' then at when 'blocked' then at else 'infinity' end,
         case state when 'scheduled' then at + interval '2 days' else at end, at, state,
         (id % 97 = 0)::integer, case state when 'dead' then 25 when 'succeeded' then 1 else 0 end,
         octet_length(payload), 'task_' || id / 7 % 20,
         case when id % 3 = 0 then 'tenant:' || id % 1000 else '' end, payload::json,
         case when id > jobs - held then id % 10 + 1 end,
         case when state = 'blocked' then 'lane:' || id / 10 end, case when state = 'blocked' then id end,
         case when state = 'dead' then
           jsonb_build_array(jsonb_build_object('attempt', 25, 'at', at, 'error', 'connection refused by host ' || id / 50 % 100)) end,
         case when state in ('succeeded', 'dead', 'canceled') then at end
  from (
    select id, now() - (jobs - id)::float8 / jobs * interval '1 day' as at, '{"user":' || id || '}' as payload,
           case when id > jobs * 0.7 then 'ready' when id > jobs * 0.65 then 'blocked' when id > jobs * 0.5 then 'scheduled'
                when id % 50 = 0 then 'dead' when id % 1000 = 1 then 'canceled' else 'succeeded' end::job_state as state
    from (select generate_series(1, jobs)) g (id) offset 0
  ) j;
  perform setval('job_id', jobs);
  foreach index in array indexes loop
    execute index;
  end loop;

  insert into worker
  select 'worker-' || n, 'host-' || n, n, array(select 'task_' || generate_series(0, 19)), '{}', 100, now(), now(), now() + interval '1 day'
  from generate_series(1, 10) n;
  insert into lease (id, worker, claimed_at, expires_at, tasks, groups, job_ids)
  select lease, 'worker-' || lease, now(), now() + interval '1 day', array_agg(distinct task), array_agg(distinct group_name), array_agg(id)
  from job where id > jobs - held group by lease;
  perform setval('lease_id', 10);
  insert into activity
  select date_trunc('minute', now(), 'UTC') - m * interval '1 minute', 'task_' || t, 1000 + m % 60 * t, m % 7, m % 13 * interval '1 second'
  from generate_series(0, 1439) m, generate_series(0, 19) t;
  insert into schedule (name, declared, cron, zone, backfill, next_at, task, payload, stamp)
  select 'report:' || n, false, '@daily', 'UTC', '0', date_trunc('day', now(), 'UTC') + interval '2 days', 'task_0', '{}', false
  from generate_series(1, jobs / 100) n;
  insert into limit_rule select 'group', 'tenant:' || n, 50 from generate_series(0, 999) n;
end $$
