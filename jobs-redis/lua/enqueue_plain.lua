-- Stores a producer's batch of jobs that have no rules, or leaves it untouched for enqueue.lua.
--
-- A lone enqueue costs little more than its script's set-up, so this one shares no module, and declares
-- only the keys that it needs. It deletes none, and so needs no `absent`.
--
-- KEYS     meta, bodies, wake, the producer's receipt; then the ready list, or with `special` all four
--          and `scheduled`
-- ARGV     {number, count, shards, largest}, which becomes the receipt
--          special  by index, {delay | at}; or empty if all are due now, at one priority
--          then the id and the envelope of each job
-- reply    'stored'; 'seen' if this number has come before; or 'unusual'
--
-- Sent twice, the second is 'seen'.

local call, keys, values = redis.call, KEYS, ARGV
local request, receipt = cmsgpack.unpack(values[1]), call('GET', keys[4])
if receipt and cmsgpack.unpack(receipt).number >= request.number then
  return 'seen'
end
local meta = call('HMGET', keys[1], 'format', 'listed', 'shards', 'max_len', 'largest')
if tonumber(meta[1]) ~= FORMAT or not meta[2] or tonumber(meta[3] or 1) ~= request.shards or tonumber(meta[4] or 0) > 0 then
  return 'unusual'
end

local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local stamp, news = struct.pack('>I6', now), true

-- Either way the first write grows, so a full server refuses the batch whole.
if values[2] == '' then
  local ids = {}
  for i = 1, request.count do
    ids[i], values[2 * i + 2] = values[2 * i + 1], stamp .. values[2 * i + 2]
  end
  call('HSET', keys[2], unpack(values, 3))
  call('RPUSH', keys[5], unpack(ids))
else
  local special, ready, delayed, soonest = cmsgpack.unpack(values[2]), {}, {}, math.huge
  for i = 1, request.count do
    local id, when = values[2 * i + 1], special[i]
    -- `now` is rounded down, so a delay counts from the next millisecond.
    local due = when and (when.at or now + 1 + when.delay) or now
    values[2 * i + 2] = (when and struct.pack('>I6', due) or stamp) .. values[2 * i + 2]
    if due > now then
      delayed[#delayed + 1], delayed[#delayed + 2], soonest = due, id, math.min(soonest, due)
    else
      local list = keys[5 + string.byte(id, 16) % 4]
      local ids = ready[list] or {}
      ready[list], ids[#ids + 1] = ids, id
    end
  end
  call('HSET', keys[2], unpack(values, 3))
  for list, ids in pairs(ready) do
    call('RPUSH', list, unpack(ids))
  end
  news = next(ready)
  if #delayed > 0 then
    news = news or soonest < (tonumber(call('ZRANGE', keys[9], '0', '0', 'WITHSCORES')[2]) or math.huge)
    call('ZADD', keys[9], unpack(delayed))
  end
end

if news and call('ZADD', keys[3], '0', '') == 1 and CLUSTERED then
  redis.pcall('PUBLISH', string.match(keys[1], '^[^:]*') .. ':wake', keys[3])
end
if request.largest > tonumber(meta[5] or 0) then
  call('HSET', keys[1], 'largest', request.largest)
end
call('SET', keys[4], values[1], 'PX', RECEIPT_HORIZON)
return 'stored'
