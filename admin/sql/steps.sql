select s.name::text, left(s.result::text, @chars::integer), length(s.result::text) > @chars::integer
from pgwork.step s where s.job_id = @id::bigint
order by s.name limit @limit::integer
