-- What a partition has for workers, as the scripts that workers call report it.

-- A partition that `is_bare` is known to have nothing that falls due, and no shelves.
local function outlook(is_bare)
  local open, job, timer, tick = setting('paused') == 0
  if not is_bare then
    job, timer, tick = first_score(key.scheduled), first_score(key.timers), first_score(key.ticks)
  end
  return {
    now = now,
    ready = open and call('EXISTS', key.critical, key.high, key.normal, key.low) > 0,
    next_due = job and timer and min(job, timer) or job or timer,
    next_tick = tick,
    shelves = open and not is_bare and call('HRANDFIELD', key.shelves, SHELVES_SHOWN) or {},
    cancels = (meta.cancels or 0) > 0 and call('SRANDMEMBER', key.cancels, CANCELS_SHOWN) or {},
    mail = (meta.mail or 0) > 0 or ((meta.inbox or 0) > 0 and meta.frozen ~= 1),
  }
end

-- A lease can be used and renewed until recovery begins, which sets its deadline to zero.
local function has_lease(run)
  return (tonumber(call('ZSCORE', key.leases, run)) or 0) > 0
end

-- A server that restarts from a snapshot, or a replica that is promoted, may hold claims that their
-- worker has settled and forgotten. Ending the lease has them recovered. Returns the lane's last number.
local function end_lease_if_behind(run, lane, answered)
  local seen = tonumber(call('HGET', key.lanes, lane)) or 0
  if seen < answered then
    call('ZADD', key.leases, 'XX', 0, run)
  end
  return seen
end
