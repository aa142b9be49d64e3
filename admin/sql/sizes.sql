-- Roughly the bytes that reading each job takes, in the order given.
select coalesce((
  select j.size + coalesce(octet_length(j.result::text), 0) + coalesce(octet_length(j.errors::text), 0)
         + coalesce(octet_length(j.meta::text), 0)
  from pgwork.job j where j.id = u.id), 0)
from unnest(@ids::bigint[]) with ordinality u (id, n)
order by u.n
