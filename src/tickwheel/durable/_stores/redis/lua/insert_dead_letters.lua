#!lua
-- Arguments: key and record, repeated.
-- Reply: for each key, 1 if its dead letter was inserted, otherwise 0.
if expected_marker == '' then return redis.error_reply(NO_STORE_MESSAGE) end

return run_idempotent(function()
  local reply = {}
  for i = 7, #ARGV, 2 do reply[#reply + 1] = redis.call('HSETNX', dead_letters, ARGV[i], ARGV[i + 1]) end
  redis.call('HSETNX', topics, topic, TOPIC_ACTIVE)
  return reply
end)
