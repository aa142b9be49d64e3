-- What is set for the whole queue.

-- Turns notifications on or off, for sessions that don't set pgwork.notify. The choice is stored as a
-- function, which the planner inlines, so that it costs an enqueue nothing. Replacing it renews every plan.
create or replace function set_notify(enabled boolean) returns void
language plpgsql security definer set search_path from current as $$
begin
  if enabled is null then
    raise invalid_parameter_value using message = 'pgwork: enabled is null';
  end if;
  execute format('create or replace function notifies_by_default() returns boolean language sql stable as %L', 'select ' || enabled);
end $$;

do $$
begin
  if to_regprocedure('notifies_by_default()') is null then
    perform set_notify(true);
  end if;
end $$;
