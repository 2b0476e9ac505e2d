-- One bounded step of upkeep: takes back the jobs of lapsed leases, and prunes.
--
-- request  recover_until  recover lapsed leases, unless it is later than this
--          resign         or give up this run's lease, blaming none of its jobs, and do no more
-- reply    {more, recovered, dead, losses}
--
-- Sent twice, it takes a second step.

begin_draining()
local budget, recovered, dead = BATCH_JOBS, 0, {}

local function blame(job)
  job.crashes = (job.crashes or 0) + 1
  save(job)
  if job.crashes >= FATAL_CRASHES then
    note_error(job, CRASHED)
    dead[#dead + 1] = job.id
    return finish(job, 'dead')
  end
  recovered = recovered + 1
  if job.crashes >= SUSPECT_CRASHES then
    shelve(job, SUSPECTS)
  else
    offer(job, true)
  end
end

local function hand_back(job)
  offer(job, true)
end

-- Ends a lease. The zero deadline stops its worker from renewing while this takes several steps.
local function take_back(run, put_back)
  call('ZADD', key.leases, 'XX', 0, run)
  while budget > 0 do
    budget = budget - 1
    local entry = with_prefix(key.held, run, 1)[1]
    if not entry then
      call('ZREM', key.leases, run)
      call('HDEL', key.lanes, run)
      for lane = 0, LANES - 1 do
        call('HDEL', key.lanes, run .. string.char(lane))
      end
      return
    end
    call('ZREM', key.held, entry)
    local ids = split_ids(entry, CLAIM_NAME + 1)
    budget = budget - #ids
    count('running', -#ids)
    load(ids)
    for i = 1, #ids do
      local job = loaded(ids[i])
      step_off(job)
      if goes_on(job) then
        put_back(job)
      end
    end
  end
end

local more = false
if request.resign then
  take_back(request.resign, hand_back)
  -- Another worker must take over the timer for the next due job.
  news = true
else
  if now <= (request.recover_until or 0) then
    for _, run in ipairs(call('ZRANGEBYSCORE', key.leases, '-inf', now - 1, 'LIMIT', 0, BATCH_JOBS)) do
      if budget > 0 then
        take_back(run, blame)
      end
    end
  end
  more = prune(BATCH_JOBS)
end
if (meta.largest or 0) > 0 and call('EXISTS', key.bodies) == 0 then
  set('largest', 0)
end

commit()
if news and call('EXISTS', key.bodies) == 1 then
  wake()
end
return cmsgpack.pack({ more = more or budget <= 0, recovered = recovered, dead = dead, losses = losses })
