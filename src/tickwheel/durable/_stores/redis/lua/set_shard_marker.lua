#!lua flags=allow-oom
-- Argument: the format marker.
return redis.call('HSET', shard_state, MARKER_FIELD, ARGV[7])
