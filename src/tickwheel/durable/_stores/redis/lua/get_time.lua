#!lua flags=no-writes
-- Reply: now_us.
return now_us
