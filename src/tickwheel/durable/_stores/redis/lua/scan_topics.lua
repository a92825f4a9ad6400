#!lua flags=no-writes
-- Arguments: the cursor and COUNT for HSCAN.
-- Reply: that of HSCAN on the topics hash.
return redis.call('HSCAN', topics, ARGV[7], 'COUNT', ARGV[8])
