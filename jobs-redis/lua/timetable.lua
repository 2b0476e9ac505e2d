-- Reads a page of the schedules. It writes nothing.
--
-- request  by_time  whether the soonest come first
--          at       how many of those to skip, or else a scan's cursor
-- reply    {items: [[name, entry, due]], next: a mark}

local scored, next_at
if request.by_time then
  scored = call('ZRANGE', key.ticks, request.at, request.at + SCHEDULES_PAGE - 1, 'WITHSCORES')
  next_at = #scored == 2 * SCHEDULES_PAGE and request.at + SCHEDULES_PAGE or 0
else
  local page = call('ZSCAN', key.ticks, string.format('%.0f', request.at), 'COUNT', SCHEDULES_PAGE)
  scored, next_at = page[2], tonumber(page[1])
end

local items = {}
for i = 1, #scored, 2 do
  items[#items + 1] = { scored[i], call('HGET', key.schedules, scored[i]) or '', tonumber(scored[i + 1]) }
end
return cmsgpack.pack({ items = items, next = next_at > 0 and { source = 0, at = next_at, after = '' } or nil })
