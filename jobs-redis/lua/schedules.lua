-- Reads schedules. It writes nothing.
--
-- request  name  the one to read, or nothing for a page of those that are due
-- reply    {now, watched_since, entries: [[name, entry]], next_tick}

local names = request.name and { request.name }
  or call('ZRANGEBYSCORE', key.ticks, '-inf', now, 'LIMIT', 0, SCHEDULES_PAGE)
local entries = {}
for _, name in ipairs(names) do
  local entry = call('HGET', key.schedules, name)
  entries[#entries + 1] = entry and { name, entry } or nil
end
return cmsgpack.pack({
  now = now,
  watched_since = call('ZCOUNT', key.leases, now, '+inf') > 0 and meta.watched_since or now,
  entries = entries,
  next_tick = first_score(key.ticks),
})
