call add_migration(oldest_client => 1, tables => '{schedule}', changes => $$
  alter function ring rename to wake_at_commit; -- the triggers follow it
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
  call vacuum_eagerly('turn', 'usage');
$$);
