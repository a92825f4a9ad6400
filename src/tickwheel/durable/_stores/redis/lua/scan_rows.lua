#!lua flags=no-writes
-- Arguments: the ScanScope, the position, the MATCH pattern and COUNT for HSCAN, and is_lookahead (1 or 0). The
-- replay_log follows the common keys.
-- Reply: the next position, or false after the shard's last page; and {key, state, record} for each row.
--
-- A position is '' at the shard's start, and then 'PHASE CURSOR STARTED_US'. Each phase scans one hash. The scope 'all'
-- scans rows before dead_letters, so it can miss only a key that was replayed since STARTED_US. Its last phase reads
-- those from the replay_log, with a score as its cursor.
local scope, position, pattern = unpack(ARGV, 7, 9)
local count, is_lookahead = tonumber(ARGV[10]), ARGV[11] == '1'
local replay_log = KEYS[COMMON_KEY_COUNT + 1]
local hashes = ({all = {rows, dead_letters}, live = {rows}, running = {lease_tokens}, dead = {dead_letters}})[scope]
local matches = {}

local function scan_hash(hash, cursor)
  local next_cursor, entries = unpack(redis.call('HSCAN', hash, cursor, 'MATCH', pattern, 'COUNT', math.max(count, 1)))
  for i = 1, #entries, 2 do
    local key = entries[i]
    local state = 'dead'
    if hash ~= dead_letters then state = redis.call('HEXISTS', lease_tokens, key) == 1 and 'running' or 'pending' end
    local record = hash == lease_tokens and redis.call('HGET', rows, key) or entries[i + 1]
    matches[#matches + 1] = {key, state, record}
  end
  return next_cursor
end

if position == '' then
  local row_count = 0
  for _, hash in ipairs(hashes) do row_count = row_count + redis.call('HLEN', hash) end
  if row_count <= count then
    for _, hash in ipairs(hashes) do
      local cursor = '0'
      repeat cursor = scan_hash(hash, cursor) until cursor == '0'
    end
    return {false, matches}
  end
  if is_lookahead then return {'', matches} end
  position = string.format('1 0 %.0f', now_us)
end

local phase, cursor, started_us = position:match('(%d+) (%d+) (%d+)')
phase = tonumber(phase)
if phase > #hashes then
  -- The page includes every key with its last score, because the next page starts after that score.
  local last_score = redis.call('ZRANGE', replay_log, cursor, '+inf', 'BYSCORE', 'LIMIT', count - 1, 1, 'WITHSCORES')[2]
  matches = read_rows(redis.call('ZRANGE', replay_log, cursor, last_score or '+inf', 'BYSCORE'))
  return {last_score ~= nil and string.format('%d %.0f %s', phase, last_score + 1, started_us), matches}
end

cursor = scan_hash(hashes[phase], cursor)
if cursor == '0' then
  phase = phase + 1
  if phase > #hashes then
    if scope ~= 'all' or redis.call('ZCOUNT', replay_log, started_us, '+inf') == 0 then return {false, matches} end
    cursor = started_us
  end
end
return {string.format('%d %s %s', phase, cursor, started_us), matches}
