-- Stamps the version, and removes what install_begin.sql made.

-- A program of an earlier version needs that version's functions, which only an upgrade from it
-- leaves behind. The version is a function rather than a row, so that reading it takes no lock.
do $$
begin
  execute format('create or replace function schema_version(out version integer, out oldest_client integer) language sql as %L',
    format('select %s, %s', script_version(), case installed_version()
      when 0 then script_version()
      when script_version() then current_setting('pgwork.install_oldest_client')::integer
      else (select greatest(installed_version(), max(m.oldest_client)) from migrations() m) end));
end $$;

drop routine installed_version, migrations, script_version, add_migration, lock_tables, run_migrations, pending_tables,
  vacuum_eagerly, pin_plans;

do $$
begin
  perform pg_catalog.set_config('search_path', pg_catalog.current_setting('pgwork.install_caller_path'), true),
          pg_catalog.set_config('pgwork.install_schema', '', true);
end $$;
