#!lua flags=no-writes
-- Arguments: the keys.
-- Reply: now_us, and {key, state, record or false} for each key.
return {now_us, read_rows({unpack(ARGV, 7)})}
