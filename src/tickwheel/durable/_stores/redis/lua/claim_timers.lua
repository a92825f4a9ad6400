#!lua flags=allow-oom
-- Arguments: limit, lease_us, lease_token, max_bytes.
-- Reply: now_us, the shard's next due time (false if it is empty or paused), the claimed keys, and their records.
local limit = tonumber(ARGV[7])
local lease_us = ARGV[8]
local lease_token = ARGV[9]
local is_paused = redis.call('HGET', topics, topic) == TOPIC_PAUSED

local keys, records = {}, {}
local claimed_count = 0
local remaining_bytes = tonumber(ARGV[10])
local is_resend = true

-- The attempt that held an expired lease has ended, so the record's attempt count is incremented.
local function claim_expired_leases()
  for _, key in ipairs(redis.call('ZRANGE', lease_index, '-inf', now_us, 'BYSCORE', 'LIMIT', '0', limit)) do
    if remaining_bytes <= 0 then return end
    if redis.call('HEXISTS', superseded_tokens, key) == 1 then
      release_superseded_lease(key)
    else
      local record = pad_record(redis.call('HGET', rows, key))
      local attempt = struct.unpack('>I4', record, ATTEMPT_INDEX) + 1
      record = record:sub(1, ATTEMPT_INDEX - 1) .. struct.pack('>I4', attempt) .. record:sub(METADATA_LENGTH_INDEX)
      redis.call('HSET', rows, key, record)
      claimed_count = claimed_count + 1
      keys[claimed_count], records[claimed_count] = key, record
      remaining_bytes = remaining_bytes - #record
    end
  end
end

-- Reads records in chunks that grow gradually, and only while they would fit at the size of those before, so that large
-- ones overshoot remaining_bytes by little.
local function claim_due_rows()
  local due_keys = redis.call('ZRANGE', due_index, '-inf', now_us, 'BYSCORE', 'LIMIT', '0', limit - claimed_count)
  local read_count = 0
  local chunk_size = 2
  while read_count < #due_keys and remaining_bytes > 0 do
    local chunk_end = math.min(read_count + chunk_size, #due_keys)
    local chunk_bytes = 0
    for _, record in ipairs(redis.call('HMGET', rows, unpack(due_keys, read_count + 1, chunk_end))) do
      record = record or ''
      read_count = read_count + 1
      claimed_count = claimed_count + 1
      keys[claimed_count], records[claimed_count] = due_keys[read_count], record
      chunk_bytes = chunk_bytes + #record
    end
    remaining_bytes = remaining_bytes - chunk_bytes
    local fitting_count = math.floor(remaining_bytes * chunk_size / (chunk_bytes + 1))
    chunk_size = math.max(math.min(fitting_count, chunk_size * 4, 128), 1)
  end
  if read_count > 0 then redis.call('ZREMRANGEBYRANK', due_index, '0', read_count - 1) end
end

local function write_leases(expiry_us)
  local lease_entries, token_entries = {}, {}
  local total_lateness_us = 0
  for i = 1, claimed_count do
    local due_us = #records[i] >= 8 and struct.unpack('>d', records[i]) or now_us
    if due_us < now_us and due_us > 0 then total_lateness_us = total_lateness_us + (now_us - due_us) end
    lease_entries[2 * i - 1], lease_entries[2 * i] = expiry_us, keys[i]
    token_entries[2 * i - 1], token_entries[2 * i] = keys[i], lease_token
  end
  redis.call('ZADD', lease_index, unpack(lease_entries))
  redis.call('HSET', lease_tokens, unpack(token_entries))
  redis.call('HINCRBY', topics, topic .. ' claims', claimed_count)
  redis.call('HINCRBYFLOAT', topics, topic .. ' lateness', total_lateness_us / 1e6)
end

-- Only the expiry is cached, not the records. With lease_token, it identifies the claimed rows on a resend.
local reply = run_idempotent(function()
  is_resend = false
  local expiry_us = string.format('%.0f', now_us + lease_us)
  if not is_paused then
    claim_expired_leases()
    claim_due_rows()
    if claimed_count > 0 then write_leases(expiry_us) end
  end
  return expiry_us
end)
if type(reply) == 'table' then return reply end -- an error

-- A timer that was cancelled in the meantime is included, because `cancel` has reported that it will run.
local function get_superseded_record(key, token)
  local entry = redis.call('HGET', shard_state, get_superseded_field(key, token))
  return entry and entry:sub(ENTRY_HEADER_SIZE + 1)
end

if is_resend then
  local expiry_us = reply
  for _, key in ipairs(redis.call('ZRANGE', lease_index, expiry_us, expiry_us, 'BYSCORE')) do
    local record = get_superseded_record(key, lease_token)
    if redis.call('HGET', lease_tokens, key) == lease_token then record = redis.call('HGET', rows, key) or '' end
    if record then
      claimed_count = claimed_count + 1
      keys[claimed_count], records[claimed_count] = key, record
    end
  end
end
return {now_us, not is_paused and get_next_due_us(due_index, lease_index), keys, records}
