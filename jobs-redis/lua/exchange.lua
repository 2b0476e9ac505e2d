-- Settles outcomes, makes due jobs ready, and claims.
--
-- request  run     the holder of the lease
--          settle  [{claim, claimed, done: packed ids, outcomes: [{id, kind, ...}]}]
--          demand  {claim, lane, number, answered, count, shelves: [{name, count}]}, or nothing
-- reply    [{lost, ids, histories: [[index, failures, crashes, again]], outlook, losses, listed}, bodies]
--
-- Sent twice, the outcomes find their jobs gone from the claim, and the demand finds its number
-- used and gets the jobs that the claim still holds.

-- This worker is about to learn whatever the marker meant. Being a removal, this also lets a full
-- server be drained.
local had_marker = call('DEL', key.wake) == 1

for _, settlement in ipairs(request.settle) do
  settle(settlement)
end
fire_timers()
promote()
if #own_mail > 0 or (meta.inbox or 0) > 0 then
  sort_mail({})
end

if request.demand then
  end_lease_if_behind(request.run, byte(request.demand.lane, -1), request.demand.answered)
end
local lost = not has_lease(request.run)
local packed, ids, bodies = '', {}, {}
if request.demand and not lost then
  packed, ids, bodies = claim(request.demand)
end

local histories = {}
if next(jobs) then
  for i = 1, #ids do
    local job = jobs[ids[i]]
    if job and (job.failures or job.crashes or job.again) then
      histories[#histories + 1] = { i - 1, job.failures or 0, job.crashes or 0, job.again or 0 }
    end
  end
end

commit()
local view = outlook()
-- What is left is passed on to another worker, who does the same.
if view.ready or (#view.shelves > 0 and (news or #ids > 0)) or (lost and (view.next_due or view.next_tick)) then
  wake(had_marker)
end
return {
  cmsgpack.pack({
    lost = lost,
    ids = packed,
    histories = histories,
    outlook = view,
    losses = losses,
    listed = meta.listed == 1,
  }),
  bodies,
}
