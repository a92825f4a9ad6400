#!lua flags=allow-oom
-- Arguments: lease_us; then key and lease_token, repeated.
-- Reply: for each key, 1 if the token still holds its lease, otherwise 0.
local expiry_us = now_us + ARGV[7]
local reply = {}
for i = 8, #ARGV, 2 do
  local key, lease_token = ARGV[i], ARGV[i + 1]
  local is_held = (redis.call('HGET', lease_tokens, key) or redis.call('HGET', superseded_tokens, key)) == lease_token
  if is_held then redis.call('ZADD', lease_index, expiry_us, key) end
  reply[#reply + 1] = is_held and 1 or 0
end
return reply
