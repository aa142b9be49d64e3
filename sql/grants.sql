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
  -- Whoever reads the jobs view calls this one, and default privileges may have kept it from them.
  if not has_function_privilege('public', 'public_state'::regproc, 'execute') then
    grant execute on function public_state to public;
  end if;
end $$;
