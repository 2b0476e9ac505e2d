-- Reads a page of the leases. It writes nothing.
--
-- request  at
-- reply    {items: [{run, about, is_valid, jobs}], next: a mark}

local page, leases = call('HSCAN', key.lanes, string.format('%.0f', request.at), 'COUNT', 40), {}
for i = 1, #page[2], 2 do
  local run = page[2][i]
  if #run == 16 then
    local jobs = 0
    for _, claim in ipairs(with_prefix(key.held, run, CLAIMS_COUNTED)) do
      jobs = jobs + (#claim - CLAIM_NAME) / 16
    end
    local left = (tonumber(call('ZSCORE', key.leases, run)) or 0) - now
    leases[#leases + 1] = { run = run, about = page[2][i + 1], is_valid = left >= 0, jobs = jobs }
  end
end
return cmsgpack.pack({ items = leases, next = page[1] ~= '0' and { source = 0, at = tonumber(page[1]), after = '' } or nil })
