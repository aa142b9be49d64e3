select coalesce(max(j.id), 0) from pgwork.job j
