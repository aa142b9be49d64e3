-- An entry point runs as the schema's owner, so nobody may call one without a grant. The other
-- functions run as their caller, who has no right to write to the tables.
do $$
declare
  entry regprocedure;
begin
  for entry in
    select p.oid from pg_proc p
    where p.pronamespace = quote_ident(current_schema())::regnamespace and p.prosecdef
      and 'search_path=' || current_setting('search_path') = any (p.proconfig)
  loop
    execute format('revoke all on function %s from public', entry);
  end loop;
  -- Whoever reads jobs calls these, and default privileges may have kept them back.
  foreach entry in array array['public_state', 'from_any_client']::regproc[]::oid[] loop
    if not has_function_privilege('public', entry, 'execute') then
      execute format('grant execute on function %s to public', entry);
    end if;
  end loop;
end $$;
