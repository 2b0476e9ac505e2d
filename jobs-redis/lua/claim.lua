-- Sets off timers, makes due jobs ready, and takes jobs for a claim.

local function fire_timers()
  local timers = call('ZRANGEBYSCORE', key.timers, '-inf', now, 'LIMIT', 0, BATCH_JOBS)
  call_all('ZREM', key.timers, timers)
  local names = {}
  for i, timer in ipairs(timers) do
    names[i] = sub(timer, 1, 1) == 'k' and sub(timer, 2)
  end
  read_keys(names)
  for _, timer in ipairs(timers) do
    local kind, subject = sub(timer, 1, 1), sub(timer, 2)
    if kind == 'e' then
      expire(fetch(subject))
    elseif kind == 'u' then
      call('HDEL', key.uniques, subject)
    elseif kind == 'f' then
      post(nil, { kind = 'lapse', flow = subject })
    else
      keys[subject].timer = 0
      stir(keys[subject])
    end
  end
end

local function promote()
  local ids = call('ZRANGEBYSCORE', key.scheduled, '-inf', now, 'LIMIT', 0, BATCH_JOBS)
  if #ids > 0 then
    call('ZREMRANGEBYRANK', key.scheduled, 0, #ids - 1)
    load(ids)
    for i = 1, #ids do
      if jobs[ids[i]] then
        offer(jobs[ids[i]])
      else
        make_ready(ids[i])
      end
    end
  end
end

local function without_tombstones(ids)
  if (meta.tombstones or 0) == 0 then
    return ids
  end
  local live, buried = {}, call('HMGET', key.tombstones, unpack(ids))
  local met = {}
  for i, id in ipairs(ids) do
    met[id] = (met[id] or 0) + 1
    if met[id] > (tonumber(buried[i]) or 0) then
      live[#live + 1] = id
    else
      use_tombstone(id)
    end
  end
  return live
end

-- Takes up to `demand.count` jobs, and about BATCH_BYTES, looking at a bounded number of entries.
local function take(demand)
  local taken, visits, bytes = {}, demand.count + BATCH_JOBS, BATCH_BYTES
  -- Sizes are asked for only in a partition that has large jobs.
  local largest = math.max(meta.largest or 0, 1)
  local weigh = largest * demand.count > BATCH_BYTES

  local function wanted()
    local most = min(demand.count - #taken, visits)
    if weigh then
      return bytes > 0 and min(most, math.ceil(bytes / largest)) or 0
    end
    return most
  end

  -- `names` and `records` are those of a lazy load, for ids that come from a ready list.
  local function consider(ids, names, records)
    local n = #taken
    if n == 0 and not (weigh or records or next(jobs)) then
      -- All are plain.
      taken = ids
      return
    end
    for i = 1, #ids do
      local id = ids[i]
      local job, passes = jobs[id], true
      if job then
        passes = gate(job, names ~= nil)
      elseif names[i] and not start_under_key(keys[names[i]], id, true) then
        passes = false
        park(keys[names[i]], remember(id, records[i]))
      end
      if passes then
        n = n + 1
        taken[n] = id
        if weigh then
          bytes = bytes - (call('HSTRLEN', key.bodies, id) - STAMP)
        end
      end
    end
  end

  for _, shelf in ipairs(demand.shelves) do
    local left = shelf.count
    while min(left, wanted()) > 0 do
      local ids = with_prefix(key.shelved, name_prefix(shelf.name), min(left, wanted()))
      left, visits = #ids > 0 and left - #ids or 0, visits - #ids
      for i, entry in ipairs(ids) do
        local job = fetch(sub(entry, -16))
        -- From the entry, so that it goes even if the record has been evicted.
        job.shelf, job.turn = shelf.name, struct_unpack('>I6', entry, #entry - 21)
        unshelve(job)
        ids[i] = job.id
      end
      consider(ids)
    end
  end

  local priority = 0
  while wanted() > 0 do
    release_stirred()
    priority = min(priority, write_ready())
    if priority > 3 then
      break
    end
    local want = wanted()
    local ids = call('LPOP', READY[priority], want) or {}
    if #ids > 0 then
      count(POPPED[priority], #ids)
    end
    if #ids < want then
      priority = priority + 1
    end
    if #ids > 0 then
      visits = visits - #ids
      ids = without_tombstones(ids)
      consider(ids, load(ids, true))
    end
  end
  return taken
end

-- Removes the jobs whose body is gone, and returns the rest with their bodies.
local function without_dangling(ids, bodies)
  local kept_ids, kept_bodies = {}, {}
  for i, id in ipairs(ids) do
    if bodies[i] then
      kept_ids[#kept_ids + 1], kept_bodies[#kept_bodies + 1] = id, bodies[i]
    else
      step_off(fetch(id))
      erase(jobs[id])
      losses.dangling[#losses.dangling + 1] = id
    end
  end
  return kept_ids, kept_bodies
end

local function bodies_of(ids)
  return #ids > 0 and call('HMGET', key.bodies, unpack(ids)) or {}
end

-- Returns the claim's ids, packed and as a list, and their bodies.
local function claim(demand)
  if (tonumber(call('HGET', key.lanes, demand.lane)) or 0) >= demand.number then
    local entry = with_prefix(key.held, demand.claim, 1)[1] or demand.claim
    local ids = split_ids(entry, #demand.claim + 1)
    load(ids)
    return table.concat(ids), ids, bodies_of(ids)
  end
  call('HSET', key.lanes, demand.lane, demand.number)

  local ids = setting('paused') == 0 and take(demand) or {}
  local bodies = bodies_of(ids)
  for i = 1, #ids do
    if not bodies[i] then
      ids, bodies = without_dangling(ids, bodies)
      break
    end
  end
  local packed = table.concat(ids)
  if #ids > 0 then
    call('ZADD', key.held, 0, demand.claim .. packed)
    count('running', #ids)
    note_waits(ids, bodies)
  end
  return packed, ids, bodies
end
