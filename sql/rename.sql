-- Entry points hold the schema's name in their search_path, where a rename leaves the old one. They
-- are told from other functions by sharing it with enqueue, which includes those that an upgrade left.
do $$
declare
  entry regprocedure;
begin
  for entry in
    select p.oid from pg_proc e, unnest(e.proconfig) setting, pg_proc p
    where e.pronamespace = quote_ident(current_schema())::regnamespace and e.proname = 'enqueue'
      and starts_with(setting, 'search_path=') and setting <> 'search_path=' || current_setting('search_path')
      and p.pronamespace = e.pronamespace and setting = any (p.proconfig)
  loop
    execute format('alter function %s set search_path from current', entry);
  end loop;
end $$;
