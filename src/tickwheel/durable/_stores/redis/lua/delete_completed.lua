#!lua flags=allow-oom
-- Arguments: lease_token, then the keys.
-- Reply: the keys that are not running under lease_token.
return run_idempotent(function()
  local lease_token = ARGV[7]
  local completed_keys, other_keys = {}, {}
  local completed_count = 0
  for i, current_token in ipairs(redis.call('HMGET', lease_tokens, unpack(ARGV, 8))) do
    if current_token == lease_token then
      completed_count = completed_count + 1
      completed_keys[completed_count] = ARGV[7 + i]
    else
      other_keys[#other_keys + 1] = ARGV[7 + i]
    end
  end
  if completed_count > 0 then
    redis.call('HDEL', rows, unpack(completed_keys))
    redis.call('HDEL', lease_tokens, unpack(completed_keys))
    redis.call('ZREM', lease_index, unpack(completed_keys))
  end
  return other_keys
end)
