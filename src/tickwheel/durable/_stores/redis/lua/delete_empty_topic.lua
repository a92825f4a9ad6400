#!lua flags=allow-oom
-- No arguments.
return run_idempotent(function()
  local is_paused = redis.call('HGET', topics, topic) == TOPIC_PAUSED
  if not is_paused and redis.call('EXISTS', rows, lease_index, dead_letters) == 0 then
    redis.call('HDEL', topics, topic, topic .. ' claims', topic .. ' lateness')
  end
  return 0
end)
