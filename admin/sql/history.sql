select m.minute as start, a.succeeded, a.failed, a.max_lag
from generate_series(date_trunc('minute', now(), 'UTC') - (@minutes::integer - 1) * interval '1 minute',
                     now(), interval '1 minute') m (minute),
lateral (
  select coalesce(sum(a.succeeded), 0)::bigint as succeeded, coalesce(sum(a.failed), 0)::bigint as failed,
         coalesce(max(a.max_lag), '0') as max_lag
  from pgwork.activity a where a.minute = m.minute and (@task::text = '' or a.task = @task::text)) a
order by m.minute
