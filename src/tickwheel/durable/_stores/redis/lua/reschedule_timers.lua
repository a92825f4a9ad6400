#!lua flags=allow-oom
-- Arguments: key, due_us and is_relative (1 or 0), repeated.
-- Reply: for each key, 1 if its row was pending and has been rescheduled, otherwise 0.
return run_idempotent(function()
  local reply, due_entries = {}, {}
  for i = 7, #ARGV, 3 do
    local key = ARGV[i]
    local due_us = ARGV[i + 1] + ARGV[i + 2] * now_us
    local record = redis.call('HEXISTS', lease_tokens, key) == 0 and redis.call('HGET', rows, key)
    if record then
      redis.call('HSET', rows, key, replace_attempt_state(record, struct.pack(ATTEMPT_STATE_FORMAT, due_us, 0, 0, 0)))
      if redis.call('HEXISTS', superseded_tokens, key) == 0 then
        due_entries[#due_entries + 1] = due_us
        due_entries[#due_entries + 1] = key
      end
    end
    reply[#reply + 1] = record and 1 or 0
  end
  enqueue_rows(due_entries)
  return reply
end)
