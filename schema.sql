-- The pgwork schema: its rules and its tables, and then a file of functions for each subject.
--
-- "psql -f schema.sql" installs it, or upgrades an earlier version, in one transaction. It can be
-- run again. Migrate and MigrationSQL use the same files, inlined.
--
-- Public: the jobs view, add_job, add_jobs, remove_job and set_notify. Everything else is private.
--
-- GLOSSARY
--   claim      a worker's taking of ready jobs, which are then "claimed" until it releases them
--   lease      the row that stands for one claim, and expires unless the worker renews it
--   outcome    what a worker reports of a run; to settle is to store outcomes
--   verdict    an ending that was decided while the job was claimed, and overrules the outcome
--   stream     the ready jobs of one task, priority and group, oldest first
--   turn       a group's place in line, which is put off while a limit or a hold keeps it from running
--   marker     a note that some lanes, parents or keys need checking
--   edge       a child's wait for one parent
--   successor  a job that waits for an earlier one with the same key
--   hold       a paused task or a snoozed group
--   charge     a claim's use of a rate limit
--
-- STATES. job.state is the stored state, and public_state derives the one that users see. A claimed
-- job stays "ready" and carries a lease, which users see as "running".
--
--   from                  to                          when                           function
--   (new)                 ready, scheduled, blocked   it is enqueued                 enqueue
--   waiting (those three) ready, scheduled, blocked   its key replaces it            replace_jobs
--   scheduled             ready; in a lane, blocked   it falls due                   promote
--   blocked               ready, scheduled            its last edge is gone          free_children
--   blocked               ready                       it is first in its lane        give_lanes
--   ready                 claimed                     a worker takes it              claim_jobs
--   claimed               succeeded, dead, canceled   job_ending says that it ends   release_jobs
--   claimed               ready, scheduled            it is to run again             release_jobs
--   claimed               (deleted)                   it succeeded, and isn't kept   delete_succeeded
--   waiting               canceled                    Cancel, or a successor         cancel_jobs
--   dead, canceled        ready, blocked              an operator retries it         retry_jobs
--   any but claimed       (deleted)                   an operator, or its Keep ends  delete_jobs, sweep_jobs
--
-- LOCK ORDER. Whoever waits for locks takes them in this order:
--   1. job_key, by key and task    2. job, by id    3. limits, in lock_limits    4. lease, by id
-- Going against it takes SKIP LOCKED or a lock_timeout. An edge changes only under its child's lock.
-- The one exception is complete_job, which runs in the application's transaction: it locks its own job,
-- and then the keys of the jobs that follow it.
--
-- RULES
--   * A worker never waits for an application: it skips a locked row and comes back. Only outcomes
--     that have been set aside wait in line for a key; see await_keys.
--   * A producer waits only for its own keys. It also locks the waiting job that a key replaces, if
--     that is free. Lanes and parents it notes in a marker, for a worker to check after the commit.
--     Only for a parent that it can't see does it wait a moment; see check_parents.
--   * A queue swings between empty and huge, so its statistics are always wrong. Queries leave the
--     planner one sensible plan, and pin_plans rules out the rest:
--       - joins are lateral, and "offset 0" keeps a subquery from being merged into its parent,
--         which would let the planner reorder the join;
--       - "(x in (select ...)) is true" is a lookup in a hash table, and never a join;
--       - "x || '' = y" and "x + 0 = y" keep the planner from an index on x;
--       - writes go by "= any" or by ctid. A write by ctid misses a row that changed since the
--         statement began, and such a row is treated as a locked one.
--   * The last release's workers run on this schema. CONTRIBUTING.md says how to change it.

-- psql gets a transaction unless it has one. MigrationSQL leaves out psql's commands.
\set ON_ERROR_STOP on \\ select now() = statement_timestamp() as pgwork_own_transaction \gset
\if :pgwork_own_transaction \\ begin; \endif

\ir sql/install_begin.sql
\ir sql/rename.sql
\ir migrations/0002_second_release.sql
call run_migrations();

-- The tables of a new queue. An existing one has got to the same through the migrations.
do $$ begin
if installed_version() > 0 then
  return;
end if;

create type job_state as enum ('scheduled', 'blocked', 'ready', 'succeeded', 'dead', 'canceled');
create type job_spec as (
  identifier text, payload json, queue_name text, run_at timestamptz,
  max_attempts integer, job_key text, priority integer, flags text[]);
create domain label as text collate "C"
  constraint names_and_keys_are_1_to_512_bytes check (octet_length(value) between 1 and 512);
create domain payload_size as integer
  constraint a_payload_is_at_most_16_mib check (value <= 16 * 1024 * 1024);

-- Job ids. It also numbers places in a lane, so that they sort with the ids.
create sequence job_id;

-- A claim sets only "lease", which no index mentions, and the fillfactor leaves room on the page
-- for the row's second version. So a claim is a heap-only update, and writes to no index.
create table job (
  id               bigint primary key,
  due_at           timestamptz not null, -- when it became ready, falls due, or expires
  created_at       timestamptz not null,
  state            job_state not null,
  priority         integer not null default 0,
  attempts         integer not null default 0, -- spent, so not counting a run under way
  size             payload_size not null,
  crashes          smallint not null default 0, -- in a row; see count_crash
  rings            boolean not null default false, -- inserting this row wakes workers at the commit
  task             text collate "C" not null,
  group_name       text collate "C" not null default '',
  payload          json not null,
  lease            bigint, -- set while a worker has claimed the job; fences that worker's writes
  verdict          text, -- succeeded, canceled or deleted while claimed: applied when it is released
  removed          boolean, -- by remove_job while claimed: it gets no further run
  run_at           timestamptz, -- null for created_at
  lane             text collate "C",
  lane_place       bigint, -- set while queued in its lane; 0 or less for the job whose turn it is
  key              text collate "C",
  replaced_by      bigint, -- the successor that took over; see supersede
  max_attempts     integer,
  meta             jsonb,
  tick             timestamptz,
  parents          integer,
  parents_dead     integer,
  parents_canceled integer,
  errors           jsonb,
  result           json,
  finished_at      timestamptz
) with (fillfactor = 47);
create index job_ready on job (task, priority, group_name, due_at, id) where state = 'ready';
create index job_not_ready on job (state, task, due_at, id, priority) where state <> 'ready';
create index job_lane on job (lane, lane_place) where lane_place is not null;

-- One claimed batch. Renewing it touches no job.
create sequence lease_id;
create table lease (
  id         bigint primary key,
  worker     text not null,
  claimed_at timestamptz not null,
  expires_at timestamptz not null,
  revoked    boolean not null default false,
  tasks      text[] not null, -- its jobs belong to none but these tasks and groups
  groups     text[] not null,
  job_ids    bigint[] not null
);
create index lease_expiry on lease (expires_at);

-- Producers lock a key's row; workers only remove it.
create table job_key (
  key          text collate "C",
  task         text collate "C",
  job_ids      bigint[] not null, -- the newest job last, after those it waits for
  unique_until timestamptz,
  primary key (key, task)
);

-- A job with a key that a worker had to skip. Producers leave it alone for a moment; see note_wanted.
create table job_wanted (
  id    bigint,
  until timestamptz,
  primary key (id, until)
);

-- A child waits until all its edges are gone.
create table edge (
  parent bigint,
  child  bigint,
  kind   text not null, -- after, after_finished; for a key's successor, replaces or appends
  primary key (parent, child)
);
create index edge_child on edge (child);

-- Lanes, parents and keys for a worker to check, from due_at on. Checking twice does no harm.
create table marker (
  due_at    timestamptz,
  id        bigint generated always as identity,
  rings     boolean not null, -- as in job
  weight    integer not null, -- the length of the longest list
  lanes     text[],
  parents   bigint[],
  keys      text[],
  key_tasks text[],
  primary key (due_at, id)
);

create table step (
  job_id bigint,
  name   label,
  result json not null,
  primary key (job_id, name)
);

create table limit_rule (
  scope       text, -- task or group
  name        label, -- a group's may end in *
  concurrency integer check (concurrency > 0),
  rate        integer check (rate > 0),
  per         interval check (per > interval '0'),
  primary key (scope, name),
  check ((rate is null) = (per is null))
);
create index limit_rule_pattern on limit_rule (length(name)) where right(name, 1) = '*';

-- Claims under a rate limit. With a running total, a window's sum is two index probes.
create table charge (
  scope      text,
  name       text collate "C",
  charged_at timestamptz,
  jobs       integer not null,
  total      bigint not null,
  expires_at timestamptz not null,
  primary key (scope, name, charged_at)
);
create index charge_expiry on charge (expires_at);

-- Where to resume reading a lane under an old snapshot. See lanes.sql.
create table lane_cursor (
  changed_at   timestamptz,
  heads_until  bigint not null, -- a live head has this place or a lower one
  waiting_from bigint not null, -- no waiting job has a lower place, or ever will
  issued_place bigint not null,
  lane         text collate "C",
  primary key (lane, changed_at)
);

-- A group's place in line, for one of its streams. See turns.sql.
create table turn (
  due_at      timestamptz, -- in the future while the group is held
  id          bigint generated always as identity,
  from_due_at timestamptz not null, -- with from_id, the position from which it covers the stream
  from_id     bigint not null,
  priority    integer,
  task        text collate "C",
  group_name  text collate "C" not null,
  primary key (task, priority, due_at, id)
);
create index turn_of_group on turn (group_name, due_at);

-- How many jobs of a task or group with a limit on concurrency are running. See usage.sql.
create table usage (
  changed_at timestamptz,
  running    integer not null,
  scope      text,
  name       text collate "C",
  primary key (scope, name, changed_at)
);

-- A rule that has changed, until a worker has brought usage and turns in line with it.
create table limit_change (
  id          bigint generated always as identity primary key,
  groups      text collate "C", -- a name or a pattern; null for a task's rule
  after_group text collate "C" not null default '' -- how far that has got
);

-- What a task or a group may start, as a claim reads it. A null is no limit.
create type allowance as (
  scope text, name text collate "C", free_slots integer, counted boolean,
  free_starts integer, span interval, refills_at timestamptz, held_until timestamptz);

-- When each of the checks in audit.sql next runs, and where it goes on.
create table audit (
  name       text primary key,
  due_at     timestamptz not null default '-infinity',
  task       text not null default '',
  priority   integer not null default 0,
  group_name text not null default ''
);

-- A paused task (until infinity) or a snoozed group.
create table hold (
  scope text,
  name  label,
  until timestamptz,
  primary key (scope, name, until)
);

create sequence schedule_revision;
create table schedule (
  name     label primary key,
  revision bigint not null default nextval('schedule_revision'),
  declared boolean not null, -- in WorkOptions: only workers that declare it fire it
  cron     text not null,
  zone     text not null,
  backfill interval not null,
  next_at  timestamptz not null,
  task     label not null,
  payload  json not null,
  options  jsonb, -- as for enqueue
  stamp    boolean not null, -- adds the tick to the payload
  declared_by text, -- the worker whose declaration this is
  -- While it can't fire, next_at is the time of the next try, and owed_at the tick that is waiting.
  owed_at  timestamptz,
  failures integer not null default 0, -- in a row
  error    text
);
create index schedule_due on schedule (next_at) where not declared;

-- Each task as the newest live worker declares it, or else the last one did.
create table task (
  name         label primary key,
  max_attempts integer not null,
  keep         interval not null
);

create table worker (
  id          text primary key,
  host        text not null,
  pid         integer not null,
  tasks       text[] not null,
  schedules   text[] not null,
  concurrency integer not null,
  started_at  timestamptz not null,
  seen_at     timestamptz not null,
  expires_at  timestamptz not null
);

-- What workers did in each minute of the last day.
create table activity (
  minute    timestamptz,
  task      text collate "C",
  succeeded bigint not null,
  failed    bigint not null,
  max_lag   interval not null, -- the longest that a job was ready before its claim
  primary key (minute, task)
);

-- These lists are short-lived, and not worth compressing.
alter table lease alter job_ids set storage external;
alter table marker alter lanes set storage external, alter parents set storage external,
  alter keys set storage external, alter key_tasks set storage external;
call vacuum_eagerly('job', 'lease', 'job_key', 'edge', 'marker', 'step', 'charge', 'hold', 'turn', 'usage', 'lane_cursor');

end $$;

-- A function in the SQL language must come after those that it calls.
\ir sql/view.sql
\ir sql/settings.sql
\ir sql/wakeups.sql
\ir sql/markers.sql
\ir sql/turns.sql
\ir sql/enqueue.sql
\ir sql/parents.sql
\ir sql/keys.sql
\ir sql/lanes.sql
\ir sql/rules.sql
\ir sql/usage.sql
\ir sql/limits.sql
\ir sql/look.sql
\ir sql/claim.sql
\ir sql/running.sql
\ir sql/settle.sql
\ir sql/operator.sql
\ir sql/workers.sql
\ir sql/schedules.sql
\ir sql/audit.sql
\ir sql/upkeep.sql
\ir sql/grants.sql
\ir sql/install_end.sql

\if :pgwork_own_transaction \\ commit; \endif
