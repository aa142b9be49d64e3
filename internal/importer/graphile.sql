-- graphile-worker's jobs, as importer.go describes them. %[1]s is the schema and a dot.
select j.id, t.identifier as task, j.payload, j.priority::integer, j.run_at, j.attempts::integer, j.max_attempts::integer,
       q.queue_name as lane, null::text as group_name, j.key,
       (select jsonb_object_agg(flag, 'true'::text) from jsonb_object_keys(j.flags) flag) as meta,
       case when j.last_error is not null then
         array[jsonb_build_object('attempt', j.attempts, 'at', j.updated_at, 'error', j.last_error)]
       end as errors,
       case when j.locked_at is not null then 'running'
            when j.attempts >= j.max_attempts then 'out of attempts'
            when q.locked_at is not null then 'behind a running job in the same queue'
       end as stays
from %[1]s_private_jobs j
join %[1]s_private_tasks t on t.id = j.task_id
left join %[1]s_private_job_queues q on q.id = j.job_queue_id
