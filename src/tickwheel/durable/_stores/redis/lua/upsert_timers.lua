#!lua
-- Arguments: for each request its options byte and due_us as a double, all concatenated; the keys; and the record
-- tails (records without due_us).
-- Reply: now_us; or if any existing row was kept, now_us and {key, state, record} for each of those.

-- An options byte is one of three conflict policies, plus RELATIVE_DUE if due_us counts from now_us. schema.py has the
-- same constants.
local REPLACE, KEEP_EXISTING, RELATIVE_DUE = 0, 2, 4
local DUE_SIZE = 8

if expected_marker == '' then return redis.error_reply(NO_STORE_MESSAGE) end

-- The most frequent call needs no functions or tables: one timer that is not the earliest, with no lease on its
-- key. Its memo is the one that run_idempotent would write.
if #ARGV == 9 and memo and call_id % SWEEP_INTERVAL_CALLS ~= 0 and struct.unpack('>d', memo, 9) < call_id then
  local key, options, due_us = ARGV[8], struct.unpack('>Bd', ARGV[7])
  if options == RELATIVE_DUE then due_us = due_us + now_us end
  local score = string.format('%d%08d', due_us / 1e8, due_us % 1e8) -- faster than %f; %d may have only 32 bits
  if due_us > 0 and options % RELATIVE_DUE == REPLACE and not redis.call('ZSCORE', lease_index, key)
    and redis.call('ZRANGE', due_index, '-inf', score, 'BYSCORE', 'LIMIT', '0', '1')[1] then
    redis.call('HSET', rows, key, struct.pack('>d', due_us) .. ARGV[9])
    redis.call('ZADD', due_index, score, key)
    local entry = struct.pack(ENTRY_HEADER_FORMAT, now_us, call_id) .. cmsgpack.pack(now_us)
    redis.call('HSET', shard_state, memo_field, entry)
    return now_us
  end
end
-- End of the fast path.

local reply = run_idempotent(function()
  local headers = ARGV[7]
  local request_count = #headers / (1 + DUE_SIZE)
  local lease_expiries = (request_count == 1 or redis.call('EXISTS', lease_index) == 1)
    and redis.call('ZMSCORE', lease_index, unpack(ARGV, 8, 7 + request_count))
  local row_entries, due_entries, kept_keys = {nil, nil}, {nil, nil}, nil
  local row_entry_count, due_entry_count = 0, 0
  local earliest_us = math.huge
  local encoded_due_us, packed_due, score -- reused while consecutive requests have the same due time
  for i = 1, request_count do
    local key, tail = ARGV[7 + i], ARGV[7 + request_count + i]
    local policy, due_us = struct.unpack('>Bd', headers, (i - 1) * (1 + DUE_SIZE) + 1)
    if policy >= RELATIVE_DUE then
      policy = policy - RELATIVE_DUE
      due_us = due_us + now_us
    end
    if due_us ~= encoded_due_us then
      encoded_due_us, packed_due, score = due_us, struct.pack('>d', due_us), string.format('%.0f', due_us)
    end
    local record = packed_due .. tail
    local existing = policy ~= REPLACE and redis.call('HGET', rows, key)
    if existing and (policy == KEEP_EXISTING or get_schedule_hash(existing) == get_schedule_hash(record)) then
      if policy ~= KEEP_EXISTING then
        redis.call('HSET', rows, key, existing:sub(1, get_body_index(existing) - 1) .. record:sub(HEADER_SIZE + 1))
      end
      kept_keys = kept_keys or {}
      kept_keys[#kept_keys + 1] = key
    else
      row_entries[row_entry_count + 1], row_entries[row_entry_count + 2] = key, record
      row_entry_count = row_entry_count + 2
      if lease_expiries and lease_expiries[i] then
        supersede_lease(key)
      else
        due_entries[due_entry_count + 1], due_entries[due_entry_count + 2] = score, key
        due_entry_count = due_entry_count + 2
        if due_us < earliest_us then earliest_us = due_us end
      end
    end
  end
  if row_entry_count > 0 then redis.call('HSET', rows, unpack(row_entries)) end
  enqueue_rows(due_entries, earliest_us)
  return kept_keys and {now_us, kept_keys} or now_us
end)
if type(reply) == 'number' or reply.err then return reply end
return {reply[1], read_rows(reply[2])}
