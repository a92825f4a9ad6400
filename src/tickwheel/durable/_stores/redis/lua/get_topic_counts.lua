#!lua flags=no-writes
-- Arguments: the topics. For each, five keys follow the common ones: its due_index, lease_index, rows, lease_tokens
-- and dead_letters.
-- Reply: for each topic, {overdue_us, row count, running count, dead count}.
local reply = {}
for i = 1, #ARGV - 6 do
  local offset = COMMON_KEY_COUNT + (i - 1) * 5
  reply[i] = {
    math.max(now_us - (get_next_due_us(KEYS[offset + 1], KEYS[offset + 2]) or now_us), 0),
    redis.call('HLEN', KEYS[offset + 3]),
    redis.call('HLEN', KEYS[offset + 4]),
    redis.call('HLEN', KEYS[offset + 5]),
  }
end
return reply
