call add_migration(oldest_client => 1, tables => '{schedule}', changes => $$
  alter function ring rename to wake_at_commit; -- the triggers follow it
  alter table schedule add declared_by text, add owed_at timestamptz, add failures integer not null default 0, add error text;
$$);
