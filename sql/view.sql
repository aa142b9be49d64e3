-- Jobs as users see them.

-- A scheduled job that has fallen due counts as ready, even before a worker has promoted it.
create or replace function public_state(state job_state, lease bigint, verdict text, due_at timestamptz)
returns text language sql stable
return case when verdict is not null then verdict
            when lease is not null then 'running'
            when state = 'scheduled' and due_at <= statement_timestamp() then 'ready'
            else state::text end;

-- Makes a text reach the client as UTF-8. pgx takes the server's default for its connection's encoding, and sends
-- and expects UTF-8 all the same. If that default is another, what Go wrote comes back as it went, and is
-- left alone. What any other client wrote is no valid UTF-8 on its way out, and is converted.
create or replace function from_any_client(value text) returns text language plpgsql stable strict as $$
declare
  client name := pg_catalog.pg_client_encoding();
begin
  if client in ('UTF8', 'SQL_ASCII') then
    return value;
  end if;
  begin
    perform pg_catalog.convert(pg_catalog.convert_to(value, client), 'UTF8', 'UTF8');
    return value;
  exception when character_not_in_repertoire or untranslatable_character then
    return pg_catalog.convert_from(pg_catalog.convert_to(value, 'UTF8'), client);
  end;
exception when character_not_in_repertoire or untranslatable_character then
  return value; -- this encoding can't carry those bytes
end $$;

-- Until a worker has declared a task, max_attempts shows the default of Go's Task.MaxAttempts.
create or replace view jobs as
select j.id,
       j.task,
       public_state(j.state, j.lease, j.verdict, j.due_at) as state,
       j.attempts + (j.lease is not null)::integer as attempt,
       case when j.removed then j.attempts + 1
            else coalesce(j.max_attempts, (select t.max_attempts from task t where t.name = j.task), 25) end as max_attempts,
       j.priority,
       coalesce(j.run_at, j.created_at) as run_at,
       j.payload,
       j.lane,
       nullif(j.group_name, '') as group_name,
       j.key,
       j.meta,
       j.errors -> -1 ->> 'error' as last_error,
       j.errors,
       j.result,
       j.tick,
       j.parents,
       j.parents_dead,
       j.parents_canceled,
       j.created_at,
       j.finished_at
from job j
where j.verdict is distinct from 'deleted';

create or replace function get_jobs(ids bigint[]) returns setof jobs
language sql stable security definer set search_path from current as $$
  select * from jobs j where j.id = any (ids)
$$;
call pin_plans('get_jobs');

create or replace function unfinished(ids bigint[]) returns bigint[]
language sql stable security definer set search_path from current as $$
  select array(select j.id from job j where j.id = any (ids) and j.finished_at is null and j.verdict is null)
$$;
call pin_plans('unfinished');
