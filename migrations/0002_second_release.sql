call add_migration(oldest_client => 1, tables => '{schedule}', changes => $$
  alter function ring rename to wake_at_commit; -- the triggers follow it

  create table job_wanted (
    id    bigint,
    until timestamptz,
    primary key (id, until)
  );

  -- remove_job becomes two functions, which sql/operator.sql fills in. Both get its grants.
  alter function remove_job rename to remove_by_key;
  create function remove_job(job_key text, out id bigint) return 0;
  create function remove_job(job_key text, identifier text, out id bigint) return 0;
  do $grants$
  declare
    granted record;
  begin
    for granted in
      select a.* from pg_proc p, aclexplode(p.proacl) a where p.oid = 'remove_by_key'::regproc and a.grantee <> 0
    loop
      execute format('grant execute on function remove_job(text), remove_job(text, text) to %s %s',
        granted.grantee::regrole, case when granted.is_grantable then 'with grant option' end);
    end loop;
  end $grants$;
  alter table schedule add declared_by text, add owed_at timestamptz, add failures integer not null default 0, add error text;

  create table turn (
    due_at      timestamptz,
    id          bigint generated always as identity,
    from_due_at timestamptz not null,
    from_id     bigint not null,
    priority    integer,
    task        text collate "C",
    group_name  text collate "C" not null,
    primary key (task, priority, due_at, id)
  );
  create index turn_of_group on turn (group_name, due_at);
  create table usage (
    changed_at timestamptz,
    running    integer not null,
    scope      text,
    name       text collate "C",
    primary key (scope, name, changed_at)
  );
  create table limit_change (
    id          bigint generated always as identity primary key,
    groups      text collate "C",
    after_group text collate "C" not null default ''
  );
  create type allowance as (
    scope text, name text collate "C", free_slots integer, counted boolean,
    free_starts integer, span interval, refills_at timestamptz, held_until timestamptz);
  create table audit (
    name       text primary key,
    due_at     timestamptz not null default '-infinity',
    task       text not null default '',
    priority   integer not null default 0,
    group_name text not null default ''
  );
  create table lane_cursor (
    changed_at   timestamptz,
    heads_until  bigint not null,
    waiting_from bigint not null,
    issued_place bigint not null,
    lane         text collate "C",
    primary key (lane, changed_at)
  );
  call vacuum_eagerly('turn', 'usage', 'lane_cursor');
$$);
