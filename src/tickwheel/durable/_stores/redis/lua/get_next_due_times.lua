#!lua flags=no-writes
-- Arguments: the topics. For each, two keys follow the common ones: its due_index and lease_index.
-- Reply: now_us, and for each topic its next due time, or false if it is empty or paused.
local due_times = {}
for i, topic_state in ipairs(redis.call('HMGET', topics, unpack(ARGV, 7))) do
  local offset = COMMON_KEY_COUNT + (i - 1) * 2
  due_times[i] = topic_state == TOPIC_ACTIVE and get_next_due_us(KEYS[offset + 1], KEYS[offset + 2])
end
return {now_us, due_times}
