-- What a partition has for workers, as the scripts that workers call report it.

local function outlook()
  return {
    now = now,
    ready = call('EXISTS', key.critical, key.high, key.normal, key.low) > 0,
    next_due = first_score(key.scheduled),
    shelves = call('HRANDFIELD', key.shelves, SHELVES_SHOWN),
  }
end

-- A lease can be used and renewed until recovery begins, which sets its deadline to zero.
local function has_lease(run)
  return (tonumber(call('ZSCORE', key.leases, run)) or 0) > 0
end
