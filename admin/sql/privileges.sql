-- What the current role lacks in a schema. There is no row if there is no schema.
select current_user::text as role, not has_schema_privilege(n.oid, 'usage') as usage,
       (select count(*) from pg_proc p where p.pronamespace = n.oid and not has_function_privilege(p.oid, 'execute')) as functions,
       (select count(*) from pg_class c
        where c.relnamespace = n.oid and c.relkind in ('r', 'v') and not has_table_privilege(c.oid, 'select')) as tables
from pg_namespace n where n.nspname = @schema::text
