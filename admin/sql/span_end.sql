-- The id that lies so many jobs further on, or null if there are fewer.
select (select j.id from pgwork.job j where j.id > @after::bigint order by j.id offset @jobs::integer - 1 limit 1)
