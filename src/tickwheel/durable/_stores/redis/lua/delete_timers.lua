#!lua flags=allow-oom
-- Arguments: the states that may be deleted, separated by spaces; then the keys.
-- Reply: for each key, the state of the deleted row, with REPEAT_SUFFIX if it was a live repeat; or '' if none.
local REPEAT_SUFFIX = '+'

return run_idempotent(function()
  local deletable_states = ARGV[7]
  local records = redis.call('HMGET', rows, unpack(ARGV, 8))
  local tokens = redis.call('HMGET', lease_tokens, unpack(ARGV, 8))
  local reply, deleted_keys = {}, {}
  for i, record in ipairs(records) do
    local key = ARGV[7 + i]
    local state = tokens[i] and 'running' or 'pending'
    if record and deletable_states:find(state) then
      if tokens[i] then supersede_lease(key) end
      deleted_keys[#deleted_keys + 1] = key
      local is_repeat = get_schedule_hash(record) ~= ONE_SHOT_SCHEDULE_HASH
      reply[i] = is_repeat and state .. REPEAT_SUFFIX or state
    elseif deletable_states:find('dead') and redis.call('HDEL', dead_letters, key) == 1 then
      reply[i] = 'dead'
    else
      reply[i] = ''
    end
  end
  if #deleted_keys > 0 then
    redis.call('HDEL', rows, unpack(deleted_keys))
    redis.call('ZREM', due_index, unpack(deleted_keys))
  end
  return reply
end)
