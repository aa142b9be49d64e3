-- The jobs of a span that match a filter. A null parameter is no condition.
select * from pgwork.jobs j
where j.id > @after::bigint and j.id <= @until::bigint
  and (@ids::bigint[] is null or j.id = any (@ids::bigint[]))
  and (@tasks::text[] is null or j.task = any (@tasks::text[]))
  and (@states::text[] is null or j.state = any (@states::text[]))
  and (@lanes::text[] is null or j.lane = any (@lanes::text[]))
  and (@groups::text[] is null or j.group_name = any (@groups::text[]))
  and (@keys::text[] is null or j.key = any (@keys::text[]))
  and (@meta::text is null or j.meta @> @meta::text::jsonb)
  and (@since::timestamptz is null or j.created_at >= @since::timestamptz)
  and (@before::timestamptz is null or j.created_at < @before::timestamptz)
  and (@error::text is null or strpos(lower(j.last_error), lower(@error::text)) > 0)
