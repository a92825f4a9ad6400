-- Inserted into every script after its shebang line, without the functions that it does not use. A script
-- operates on one shard of one topic. schema.py describes these keys and the record layout.
-- A script's own arguments start at ARGV[7].
local rows = KEYS[1]
local due_index = KEYS[2]
local lease_index = KEYS[3]
local lease_tokens = KEYS[4]
local superseded_tokens = KEYS[5]
local dead_letters = KEYS[6]
local topics = KEYS[7]
local shard_state = KEYS[8]
local COMMON_KEY_COUNT = 8
local topic = ARGV[1]
local shard = ARGV[2]
local channel = ARGV[3]
local expected_marker = ARGV[4]
local call_id = tonumber(ARGV[5])
local memo_field = ARGV[6]

local MARKER_FIELD = 'format'
local NO_STORE_MESSAGE = 'ERR there is no store with this prefix, and create is False'
local state_values = redis.call('HMGET', shard_state, MARKER_FIELD, memo_field)
local marker, memo = state_values[1], state_values[2]
if expected_marker ~= '' and marker ~= expected_marker then
  return redis.error_reply('LAYOUT the format marker of this shard is missing or has changed')
end

local server_time = redis.call('TIME')
local now_us = server_time[1] * 1000000 + server_time[2]

-- One-based positions of the fields in a record. due_us is at 1 and due_offset_us at 9.
local GENERATION_ID_INDEX = 17
local SCHEDULE_HASH_INDEX = 25
local ATTEMPT_INDEX = 33
local METADATA_LENGTH_INDEX = 37
local HEADER_SIZE = 38

local ONE_SHOT_SCHEDULE_HASH = '\0\0\0\0\0\0\0\0'
local ATTEMPT_STATE_FORMAT = '>ddI4H' -- due_us, due_offset_us, attempt, length of attempt_metadata
local ENTRY_HEADER_FORMAT, ENTRY_HEADER_SIZE = '>dd', 16 -- of an entry in shard_state: now_us, call_id
local ENTRY_TTL_US = 60000000
local SWEEP_INTERVAL_CALLS = 32
local TOPIC_ACTIVE, TOPIC_PAUSED = '0', '1'

-- Gives a missing or truncated record a zeroed header, so that its bytes are preserved as the body.
local function pad_record(record)
  record = record or ''
  return #record >= HEADER_SIZE and record or string.rep('\0', HEADER_SIZE) .. record
end

-- A corrupt record can hold NaN, which ZADD rejects.
local function get_due_us(record)
  local due_us = struct.unpack('>d', pad_record(record))
  return due_us == due_us and due_us or 0
end

local function get_schedule_hash(record)
  return record:sub(SCHEDULE_HASH_INDEX, ATTEMPT_INDEX - 1)
end

local function get_body_index(record)
  return HEADER_SIZE + 1 + struct.unpack('>H', record, METADATA_LENGTH_INDEX)
end

-- attempt_state is ATTEMPT_STATE_FORMAT and then attempt_metadata. generation_id, schedule_hash and body are kept.
local function replace_attempt_state(record, attempt_state)
  record = pad_record(record)
  return attempt_state:sub(1, GENERATION_ID_INDEX - 1)
    .. record:sub(GENERATION_ID_INDEX, ATTEMPT_INDEX - 1)
    .. attempt_state:sub(GENERATION_ID_INDEX)
    .. record:sub(get_body_index(record))
end

local function get_min_score(sorted_set)
  return tonumber(redis.call('ZRANGE', sorted_set, '0', '0', 'WITHSCORES')[2]) or math.huge
end

-- The earliest due time or lease expiry, or false.
local function get_next_due_us(topic_due_index, topic_lease_index)
  local next_due_us = math.min(get_min_score(topic_due_index), get_min_score(topic_lease_index))
  return next_due_us < math.huge and next_due_us
end

-- pcall ignores an ACL error: listeners also poll, so a user who may not publish only adds latency.
local function notify_listeners(due_us)
  redis.pcall('SPUBLISH', channel, string.format('%s %s %.0f', topic, shard, due_us - now_us))
end

-- due_entries alternates due times and keys, as ZADD takes them. A topic is listed when its first row is enqueued.
-- earliest_us is optional.
local function enqueue_rows(due_entries, earliest_us)
  if #due_entries == 0 then return end
  if not earliest_us then
    earliest_us = math.huge
    for i = 1, #due_entries, 2 do earliest_us = math.min(earliest_us, due_entries[i]) end
  end
  local previous_earliest_us = get_min_score(due_index)
  if earliest_us < previous_earliest_us then notify_listeners(earliest_us) end
  redis.call('ZADD', due_index, unpack(due_entries))
  if previous_earliest_us == math.huge then redis.call('HSETNX', topics, topic, TOPIC_ACTIVE) end
end

local function get_superseded_field(key, lease_token)
  return lease_token .. ' ' .. key
end

-- Call this before changing the row. Its record is saved in case the claim that leased it is resent.
local function supersede_lease(key)
  local lease_token = redis.call('HGET', lease_tokens, key)
  if lease_token then
    redis.call('HDEL', lease_tokens, key)
    redis.call('HSET', superseded_tokens, key, lease_token)
    local entry = struct.pack(ENTRY_HEADER_FORMAT, now_us, 0) .. (redis.call('HGET', rows, key) or '')
    redis.call('HSET', shard_state, get_superseded_field(key, lease_token), entry)
  end
end

-- Makes the replacement row, if there is one, claimable.
local function release_superseded_lease(key)
  redis.call('HDEL', shard_state, get_superseded_field(key, redis.call('HGET', superseded_tokens, key)))
  redis.call('HDEL', superseded_tokens, key)
  redis.call('ZREM', lease_index, key)
  local record = redis.call('HGET', rows, key)
  if record then enqueue_rows({get_due_us(record), key}) end
end

-- Entries have no Redis expiry, because a server at maxmemory may evict what has one.
local function delete_expired_entries()
  local entries = redis.call('HRANDFIELD', shard_state, 4, 'WITHVALUES')
  for i = 1, #entries, 2 do
    if entries[i] ~= MARKER_FIELD and struct.unpack(ENTRY_HEADER_FORMAT, entries[i + 1]) < now_us - ENTRY_TTL_US then
      redis.call('HDEL', shard_state, entries[i])
    end
  end
end

-- Runs operation once for each call_id; a resent call gets the reply from its memo. The memo is rewritten on a resend
-- too, because WAIT waits only for writes that were made on its own connection.
local function run_idempotent(operation)
  local last_call_id = memo and struct.unpack('>d', memo, 9) or 0
  local reply
  if last_call_id > call_id then
    return redis.error_reply('ERR stale call_id: the client has already sent a later call')
  elseif last_call_id == call_id then
    reply = cmsgpack.unpack(memo:sub(ENTRY_HEADER_SIZE + 1))
  else
    reply = operation()
  end
  redis.call('HSET', shard_state, memo_field, struct.pack(ENTRY_HEADER_FORMAT, now_us, call_id) .. cmsgpack.pack(reply))
  if not memo or call_id % SWEEP_INTERVAL_CALLS == 0 then delete_expired_entries() end
  return reply
end

-- Returns {key, state, record} for each key's live row, or else its dead letter. record is false if it has neither.
local function read_rows(keys)
  local reply = {}
  if #keys == 0 then return reply end
  local records = redis.call('HMGET', rows, unpack(keys))
  local tokens = redis.call('HMGET', lease_tokens, unpack(keys))
  for i, key in ipairs(keys) do
    local state = tokens[i] and 'running' or records[i] and 'pending' or 'dead'
    reply[i] = {key, state, records[i] or redis.call('HGET', dead_letters, key)}
  end
  return reply
end
