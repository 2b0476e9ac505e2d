-- Settles outcomes, makes due jobs ready, and claims.
--
-- request  run     the holder of the lease
--          settle  [{claim, claimed, done: packed ids, outcomes: [{id, kind, ...}]}]
--          demand  {claim, lane, number, answered, count, shelves: [{name, count}]}, or nothing
-- reply    [{lost, histories: [[index, failures, crashes, again]], outlook, losses, listed}, the claim's
--          entry in `held`, bodies]
--
-- Sent twice, the outcomes find their jobs gone from the claim, and the demand finds its number
-- used and gets the jobs that the claim still holds.

-- This worker is about to learn whatever the marker meant. Being a removal, this also lets a full
-- server be drained.
local had_marker = call('DEL', key.wake) == 1

for _, settlement in ipairs(request.settle) do
  settle(settlement)
end
-- One question in place of six, for a partition that has only ready and running jobs.
local is_bare = not rules and call('EXISTS', key.timers, key.scheduled, key.ticks, key.shelves) == 0
if not is_bare then
  promote()
end
if (rules and #rules.own_mail > 0) or (meta.inbox or 0) > 0 then
  load_rules().sort_mail({})
end

local demand = request.demand
local seen = demand and end_lease_if_behind(request.run, demand.lane, demand.answered)
local lost = not has_lease(request.run)
local entry, ids, bodies = '', {}, {}
if demand and not lost then
  entry, ids, bodies = claim(demand, seen)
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

if rules then
  rules.commit()
else
  write_ready()
  write_meta()
end
local view = outlook(is_bare and not rules)
-- What is left is passed on to another worker, who does the same.
if view.ready or (#view.shelves > 0 and (news or #ids > 0)) or (lost and (view.next_due or view.next_tick)) then
  wake(had_marker)
end
return {
  cmsgpack.pack({
    lost = lost,
    histories = histories,
    outlook = view,
    losses = losses,
    listed = meta.listed == 1,
  }),
  entry,
  bodies,
}
