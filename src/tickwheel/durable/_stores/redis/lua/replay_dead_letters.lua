#!lua flags=allow-oom
-- Arguments: the keys. The replay_log follows the common keys.
-- Reply: the count of dead letters replayed.
local replay_log = KEYS[COMMON_KEY_COUNT + 1]
local REPLAY_LOG_TTL_SECONDS = 3600

return run_idempotent(function()
  local replayed_count = 0
  local due_entries = {}
  for i = 7, #ARGV do
    local key = ARGV[i]
    local dead_letter = redis.call('HEXISTS', rows, key) == 0 and redis.call('HGET', dead_letters, key)
    if dead_letter then
      -- A dead letter's due_us is its occurrence, which due_offset_us preserves.
      local due_offset_us = now_us - get_due_us(dead_letter)
      local record = replace_attempt_state(dead_letter, struct.pack(ATTEMPT_STATE_FORMAT, now_us, due_offset_us, 0, 0))
      record = record:sub(1, SCHEDULE_HASH_INDEX - 1) .. ONE_SHOT_SCHEDULE_HASH .. record:sub(ATTEMPT_INDEX)
      redis.call('HSET', rows, key, record)
      redis.call('HDEL', dead_letters, key)
      if redis.call('HEXISTS', superseded_tokens, key) == 0 then
        due_entries[#due_entries + 1] = now_us
        due_entries[#due_entries + 1] = key
      end
      redis.call('ZADD', replay_log, now_us, key)
      replayed_count = replayed_count + 1
    end
  end
  enqueue_rows(due_entries)
  -- Trim no more entries than a call can add, to bound the script's duration.
  local expired_count = redis.call('ZCOUNT', replay_log, '-inf', now_us - REPLAY_LOG_TTL_SECONDS * 1000000)
  if expired_count > 0 then redis.call('ZREMRANGEBYRANK', replay_log, 0, math.min(expired_count, 1000) - 1) end
  redis.call('EXPIRE', replay_log, REPLAY_LOG_TTL_SECONDS)
  return replayed_count
end)
