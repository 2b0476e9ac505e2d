-- What a partition has for workers, as the scripts that workers call report it.

local function outlook()
  local open = setting('paused') == 0
  local job, timer = first_score(key.scheduled), first_score(key.timers)
  return {
    now = now,
    ready = open and call('EXISTS', key.critical, key.high, key.normal, key.low) > 0,
    next_due = job and timer and min(job, timer) or job or timer,
    next_tick = first_score(key.ticks),
    shelves = open and call('HRANDFIELD', key.shelves, SHELVES_SHOWN) or {},
    cancels = (meta.cancels or 0) > 0 and call('SRANDMEMBER', key.cancels, CANCELS_SHOWN) or {},
    mail = (meta.mail or 0) > 0 or ((meta.inbox or 0) > 0 and meta.frozen ~= 1),
  }
end

-- A lease can be used and renewed until recovery begins, which sets its deadline to zero.
local function has_lease(run)
  return (tonumber(call('ZSCORE', key.leases, run)) or 0) > 0
end

-- A server that restarts from a snapshot, or a replica that is promoted, may hold claims that their
-- worker has settled and forgotten. Ending the lease has them recovered.
local function end_lease_if_behind(run, lane, answered)
  if answered > 0 and (tonumber(call('HGET', key.lanes, run .. string.char(lane))) or 0) < answered then
    call('ZADD', key.leases, 'XX', 0, run)
  end
end
