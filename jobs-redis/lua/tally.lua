-- Counts what must agree in a partition, in constant time for any backlog. It writes nothing.

local listed = -(meta.tombstones or 0)
for _, list in pairs(READY) do
  listed = listed + call('LLEN', list)
end
local ended = call('ZCARD', key.dead) + call('ZCARD', key.finished)
local waiting = call('ZCARD', key.shelved) + call('ZCARD', key.lines) + (meta.blocked or 0)

local leaseless, from = 0, '-'
for _ = 1, LISTED_JOBS do
  local claim = call('ZRANGEBYLEX', key.held, from, '+', 'LIMIT', 0, 1)[1]
  if not claim then
    break
  end
  from = '(' .. sub(claim, 1, 16) .. AFTER_ALL
  leaseless = leaseless + (call('ZSCORE', key.leases, sub(claim, 1, 16)) and 0 or 1)
end

return cmsgpack.pack({
  bodies = call('HLEN', key.bodies),
  placed = math.max(listed + call('ZCARD', key.scheduled) + waiting + (meta.running or 0) + ended, 0),
  endings = call('HLEN', key.endings),
  ended = ended,
  leaseless = leaseless,
  mail = call('ZCARD', key.outbox) + call('LLEN', key.inbox),
  frozen = meta.frozen == 1,
})
