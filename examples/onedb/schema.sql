create extension vector;

create table documents (
  id          bigint generated always as identity primary key,
  request_key text unique, -- the Idempotency-Key that created it
  request_sum bytea not null,
  body        jsonb not null check (jsonb_typeof(body -> 'text') is not distinct from 'string'),
  status      text not null default 'draft',
  words       tsvector,
  embedding   vector(64)
);
create index on documents using gin (words);
create index on documents using hnsw (embedding vector_cosine_ops);

create table transitions (before text, after text, primary key (before, after));
insert into transitions values ('draft', 'review'), ('review', 'draft'), ('review', 'published');

-- Writes no WAL, and is empty after a crash.
create unlogged table cache (key text primary key, value json not null, expires_at timestamptz not null);

-- A burst of edits makes one job, a second after the last.
create function reindex_document() returns trigger language plpgsql as $$
begin
  perform pgwork.add_job('index', to_json(new.id), job_key => new.id::text, run_at => clock_timestamp() + interval '1 second');
  return null;
end $$;
create trigger reindex after insert or update of body on documents for each row execute function reindex_document();
