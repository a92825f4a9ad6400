#!lua flags=no-writes
-- Argument: limit.
-- Reply: key and due_us, repeated, earliest first.
return redis.call('ZRANGE', due_index, 0, ARGV[7] - 1, 'WITHSCORES')
