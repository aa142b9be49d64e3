-- What the database records about a torture run, each row in the transaction that it is about.

create table public.ledger (tx bigint primary key, jobs integer not null, mixed integer not null);

-- No unique index, so that a second effect is stored and seen.
create table public.effect (ref bigint not null);

create function public.microseconds(t timestamptz) returns bigint language sql
return extract(epoch from t) * 1e6;

-- A claim's time also reaches the handler, in the job's metadata. So each run can be matched with
-- its claim, and one with no match was claimed on a primary whose last commits were lost.
create table public.claim (id bigint not null, began bigint not null, at bigint not null, node text not null);

create function public.record_claim() returns trigger language plpgsql as $$
declare
  at bigint := public.microseconds(clock_timestamp());
begin
  insert into public.claim values (new.id, public.microseconds(now()), at, current_setting('application_name'));
  new.meta := jsonb_build_object('claim', at::text);
  return new;
end $$;

create trigger record_claim before update of lease on pgwork.job
for each row when (old.lease is null and new.lease is not null and new.task not like 'bulk%')
execute function public.record_claim();

create table public.stored (id bigint not null, at bigint not null);

create function public.record_outcome() returns trigger language plpgsql as $$
begin
  insert into public.stored values (old.id, public.microseconds(clock_timestamp()));
  return null;
end $$;

create trigger record_outcome after delete on pgwork.job
for each row when (old.task = 'canary') execute function public.record_outcome();
