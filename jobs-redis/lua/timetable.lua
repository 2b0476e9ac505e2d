-- Reads a page of the schedules, the soonest first. It writes nothing.
--
-- request  at  how many to skip
-- reply    {items: [[name, entry, due]], next: a mark}

local scored, items = call('ZRANGE', key.ticks, request.at, request.at + SCHEDULES_PAGE - 1, 'WITHSCORES'), {}
for i = 1, #scored, 2 do
  items[#items + 1] = { scored[i], call('HGET', key.schedules, scored[i]) or '', tonumber(scored[i + 1]) }
end
local next_mark = #items == SCHEDULES_PAGE and { source = 0, at = request.at + #items, after = '' } or nil
return cmsgpack.pack({ items = items, next = next_mark })
