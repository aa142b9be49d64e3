call add_migration(oldest_client => 1, tables => '{}', changes => $$
  alter function ring rename to wake_at_commit; -- the triggers follow it
$$);
