-- The rules of limits, and pauses.

-- How long the group patterns are, longest first. There are few lengths, however many patterns.
create or replace function pattern_lengths() returns integer[] language sql stable as $$
  with recursive pattern (length) as (
    (select length(r.name) from limit_rule r where right(r.name, 1) = '*' order by 1 desc limit 1)
    union all
    select (select length(r.name) from limit_rule r where right(r.name, 1) = '*' and length(r.name) < p.length order by 1 desc limit 1)
    from pattern p where p.length is not null
  )
  select array(select p.length from pattern p where p.length is not null)
$$;

-- The rule for a task or group: its own, or for a group the longest pattern that matches.
-- Arguments take one collation from the caller, and the index serves only a column's own.
create or replace function matching_rule(of_scope text, of_name text, lengths integer[])
returns setof limit_rule language sql stable as $$
  (select * from limit_rule r where r.scope = of_scope collate "default" and r.name = of_name)
  union all
  (select r.* from unnest(lengths) p (length),
   lateral (select * from limit_rule r where r.scope = 'group' and r.name = left(of_name, p.length - 1) || '*' offset 0) r
   where of_scope = 'group' and of_name <> '')
  limit 1
$$;

create or replace function rule_for(of_scope text, of_name text) returns setof limit_rule language sql stable as $$
  select * from matching_rule(of_scope, of_name, pattern_lengths())
$$;

create or replace function set_limit(of_scope text, of_name text, concurrency integer, rate integer, per interval)
returns void language plpgsql security definer set search_path from current as $$
begin
  if concurrency is null and rate is null then
    delete from limit_rule r where r.scope = of_scope and r.name = of_name;
  else
    insert into limit_rule as r (scope, name, concurrency, rate, per) values (of_scope, of_name, concurrency, rate, per)
    on conflict (scope, name) do update set concurrency = excluded.concurrency, rate = excluded.rate, per = excluded.per
    where (r.concurrency, r.rate, r.per) is distinct from (excluded.concurrency, excluded.rate, excluded.per);
  end if;
  if found then
    insert into limit_change (groups) values (case when of_scope = 'group' then of_name end);
    perform notify('control');
  end if;
end $$;
call pin_plans('set_limit');

create or replace function set_paused(task text, paused boolean)
returns void language plpgsql security definer set search_path from current as $$
begin
  if paused then
    insert into hold (scope, name, until) values ('task', task, 'infinity') on conflict do nothing;
  else
    delete from hold h where h.scope = 'task' and h.name = task;
  end if;
  perform notify('control');
end $$;
call pin_plans('set_paused');

-- Brings counts and turns in line with a page of changed rules, and returns how many it dealt with.
-- A pattern's change leaves alone the groups that have a longer rule, which may be many and all held.
create or replace function apply_limit_changes()
returns integer language plpgsql security definer set search_path from current as $$
declare
  page constant integer := 2000;
  changes limit_change[] := array(select c from limit_change c order by c.id limit page for update skip locked);
  change limit_change;
  prefix text;
  groups text[];
  last_group text;
  lengths integer[];
  done bigint[] := '{}';
begin
  if cardinality(changes) = 0 or not recount_usage(true) or not lock_limits(null) then
    return 0;
  end if;
  perform nextval('limit_change_id_seq'); -- tells a claim that read the rules before these locks to read them again
  groups := '{}';
  lengths := pattern_lengths();
  foreach change in array changes loop
    exit when cardinality(groups) >= page or last_group is not null;
    if right(change.groups, 1) = '*' then
      prefix := left(change.groups, -1);
      -- If the page ends under a longer pattern, the next skips that pattern's groups, as far as ASCII goes.
      select groups || array_agg(distinct t.group_name) filter (where starts_with(t.group_name, prefix) and r.name is null),
             case when count(*) = page and starts_with(max(t.group_name), prefix) then
               greatest(max(t.group_name), max(left(r.name, -1) || chr(127)) filter (where right(r.name, 1) = '*')) end
      into groups, last_group
      from (select t.group_name from turn t
            where t.group_name >= prefix and t.group_name > change.after_group order by t.group_name limit page) t
      left join lateral (select r.name from matching_rule('group', t.group_name, lengths) r
                         where starts_with(t.group_name, prefix) offset 0) r on length(r.name) > length(change.groups);
    elsif change.groups is not null then
      groups := groups || change.groups;
    end if;
    if last_group is null then
      done := done || change.id;
    else
      update limit_change c set after_group = last_group where c.id = change.id;
    end if;
  end loop;
  perform resume_turns(groups);
  delete from limit_change c where c.id = any (done);
  return greatest(cardinality(done), 1);
end $$;
call pin_plans('apply_limit_changes');
