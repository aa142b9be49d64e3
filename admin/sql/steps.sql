select s.name::text, left(s.result::text, @chars::integer) as result, length(s.result::text) > @chars::integer as cut
from pgwork.step s where s.job_id = @id::bigint
order by s.name limit @limit::integer
