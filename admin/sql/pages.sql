-- The time, and the job table's size in pages. The subquery makes a missing grant or schema say so.
select now(), pg_relation_size('job') / current_setting('block_size')::integer as pages
from (select count(*) from pgwork.job where false) j
