-- Counts a partition's jobs. It writes nothing.

local ready = -(meta.tombstones or 0)
for _, list in pairs(READY) do
  ready = ready + call('LLEN', list)
end
-- Due jobs stay in `scheduled` until a worker comes, but they wait for nothing else.
local due = call('ZCOUNT', key.scheduled, '-inf', now)

-- The oldest is at the front of a list. Past tombstones, it is looked for in steps that grow.
local oldest = due > 0 and first_score(key.scheduled) or nil
for _, list in pairs(READY) do
  local at, last = 0, call('LLEN', list) - 1
  while at <= last do
    local id = call('LINDEX', list, at)
    if call('HEXISTS', key.tombstones, id) == 0 then
      local record, body = call('HGET', key.records, id), call('HGET', key.bodies, id)
      local again = record and byte(record) ~= 0 and cmsgpack.unpack(record).again
      oldest = min(oldest or now, again or body and first_due(body) or now)
      break
    end
    at = math.max(at + 1, min(at + math.floor(at / 4), last))
  end
end

local shelves, counts = {}, call('HRANDFIELD', key.shelves, SHELVES_SHOWN, 'WITHVALUES')
for i = 1, #counts, 2 do
  shelves[#shelves + 1] = { counts[i], tonumber(counts[i + 1]) }
end

return cmsgpack.pack({
  ready = math.max(ready, 0) + due,
  scheduled = call('ZCARD', key.scheduled) - due,
  waiting = call('ZCARD', key.shelved) + call('ZCARD', key.lines) + (meta.blocked or 0),
  running = math.max(meta.running or 0, 0),
  dead = call('ZCARD', key.dead),
  finished = call('ZCARD', key.finished),
  succeeded = meta.succeeded or 0,
  failed = meta.failed or 0,
  dropped = meta.dropped or 0,
  workers = call('ZCOUNT', key.leases, now, '+inf'),
  paused = setting('paused') == 1,
  oldest_ready = oldest and now - oldest,
  shelves = shelves,
})
