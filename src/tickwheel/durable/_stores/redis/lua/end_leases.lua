#!lua flags=allow-oom
-- Arguments: key, lease_token, RowAction, keep_superseded (1 or 0), attempt_state and dead_letter ('' for none),
-- repeated.
-- Reply: the LeaseStatus of each.
local ACTION_NONE, ACTION_DELETE = '0', '1'
local STALE, ENDED, KEPT = 0, 1, 2

return run_idempotent(function()
  local reply, due_entries = {}, {}
  for i = 7, #ARGV, 6 do
    local key, lease_token, action, keep_superseded, attempt_state, dead_letter = unpack(ARGV, i, i + 5)
    local status = ENDED
    if action ~= ACTION_NONE and redis.call('HGET', lease_tokens, key) == lease_token then
      redis.call('HDEL', lease_tokens, key)
      redis.call('ZREM', lease_index, key)
      if dead_letter ~= '' then redis.call('HSET', dead_letters, key, dead_letter) end
      if action == ACTION_DELETE then
        redis.call('HDEL', rows, key)
      else
        redis.call('HSET', rows, key, replace_attempt_state(redis.call('HGET', rows, key), attempt_state))
        due_entries[#due_entries + 1] = struct.unpack('>d', attempt_state)
        due_entries[#due_entries + 1] = key
      end
    elseif redis.call('HGET', superseded_tokens, key) ~= lease_token then
      status = STALE
    elseif keep_superseded == '1' then
      status = KEPT
    else
      release_superseded_lease(key)
    end
    reply[#reply + 1] = status
  end
  enqueue_rows(due_entries)
  return reply
end)
