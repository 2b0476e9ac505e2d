-- Reads one tier of the history. It writes nothing.
--
-- request  tier  from 1
-- reply    [[start, succeeded, failed, started, waited]], for every span up to the present one

local length, fields, spans = TIERS[request.tier][1], {}, {}
for i = 1, TIERS[request.tier][2] do
  local start
  start, fields[i] = span_of(request.tier, now - (TIERS[request.tier][2] - i) * length)
  spans[i] = { start, 0, 0, 0, 0 }
end
local _, gains = unbooked()
for i, stored in ipairs(call('HMGET', key.history, unpack(fields))) do
  local span = spans[i]
  if stored and struct_unpack('>I6', stored) == span[1] then
    span[1], span[2], span[3], span[4], span[5] = struct_unpack(SPAN, stored)
  end
  if meta.span and span_of(request.tier, meta.span) == span[1] then
    for sum, gain in ipairs(gains) do
      span[sum + 1] = span[sum + 1] + gain
    end
  end
end
return cmsgpack.pack(spans)
