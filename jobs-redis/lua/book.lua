-- The exchange's part in the history.

if meta.span ~= now - now % TIERS[1][1] then
  local totals, gains = unbooked()
  if meta.span and gains[1] + gains[2] + gains[3] > 0 then
    begin_draining()
    local fields = { 'booked', struct.pack('>dddd', unpack(totals)) }
    for tier = 1, #TIERS do
      local start, field = span_of(tier, meta.span)
      local old = call('HGET', key.history, field)
      old = old and struct_unpack('>I6', old) == start and { struct_unpack(SPAN, old) } or { start, 0, 0, 0, 0 }
      fields[2 * tier + 1] = field
      fields[2 * tier + 2] =
        struct.pack(SPAN, start, old[2] + gains[1], old[3] + gains[2], old[4] + gains[3], old[5] + gains[4])
    end
    call('HSET', key.history, unpack(fields))
  end
  set('span', now - now % TIERS[1][1])
end

-- The first and the last job of a claim stand for all.
local function note_waits(ids, bodies)
  local first, last = jobs[ids[1]], jobs[ids[#ids]]
  local both = math.max(now - (first and first.again or first_due(bodies[1])), 0)
    + math.max(now - (last and last.again or first_due(bodies[#ids])), 0)
  count('started', #ids)
  count('waited', math.floor(both * #ids / 2))
end
