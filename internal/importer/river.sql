-- River's unfinished jobs, as importer.go describes them. %[1]s is the schema and a dot, or nothing.
-- Its default priority is 1, and what it keeps in the metadata for itself is of no use elsewhere.
-- River Pro cancels a pending job whose dependency is deleted, and releases one of a sequence when the
-- one before it has run. So what shares a workflow or a sequence with a pending job stays.
select j.id, j.kind as task, j.args::json as payload, j.priority - 1 as priority, j.scheduled_at as run_at,
       j.attempt::integer as attempts, j.max_attempts::integer,
       null::text as lane, nullif(j.queue, 'default') as group_name, encode(j.unique_key, 'hex') as key,
       (select jsonb_object_agg(m.key, m.value) from (
          select tag::text, 'true' from unnest(j.tags) tag where tag is not null
          union all
          select e.key, coalesce(e.value, 'null')
          from jsonb_each_text(case jsonb_typeof(j.metadata) when 'object' then j.metadata end) e
          where not starts_with(e.key, 'river:') and e.key <> 'snoozes'
        ) m (key, value)) as meta,
       j.errors[greatest(cardinality(j.errors) - 9, 1):] as errors,
       case when j.state in ('running', 'pending') then j.state::text
            when j.metadata ? 'workflow_id' and j.metadata -> 'workflow_id' in (
              select p.metadata -> 'workflow_id' from %[1]sriver_job p where p.state = 'pending')
              then 'in a workflow with pending jobs, which River would cancel'
            when j.metadata ? 'seq_key' and j.metadata -> 'seq_key' in (
              select p.metadata -> 'seq_key' from %[1]sriver_job p where p.state = 'pending')
              then 'in a sequence with pending jobs, which wait for it'
       end as stays
from %[1]sriver_job j
where j.finalized_at is null
