-- What the database records about a torture run, each row in the transaction that it is about.

create table public.ledger (tx bigint primary key, bulk integer not null, mixed integer not null);

-- No unique index, so that a second effect is stored and seen.
create table public.effect (ref bigint not null);

create table public.claim (name text not null, at timestamptz not null);

create function public.record_claims() returns trigger language plpgsql as $$
begin
  insert into public.claim
  select unnest(array['task:' || j.task, 'group:' || j.group_name]), clock_timestamp()
  from pgwork.job j where j.id = any (new.job_ids) and j.task = 'rated';
  return null;
end $$;

create trigger record_claims after insert on pgwork.lease
for each row when ('rated' = any (new.tasks)) execute function public.record_claims();
