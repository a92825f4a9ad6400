#!lua flags=allow-oom
-- Argument: paused (1 or 0).
return run_idempotent(function()
  local paused = ARGV[7] == '1'
  if paused then
    redis.call('HSET', topics, topic, TOPIC_PAUSED)
  elseif redis.call('HGET', topics, topic) == TOPIC_PAUSED then
    redis.call('HSET', topics, topic, TOPIC_ACTIVE)
    notify_listeners(now_us)
  end
  return 0
end)
