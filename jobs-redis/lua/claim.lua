-- Sets off timers, makes due jobs ready, and takes jobs for a claim.

local function promote()
  local timers = call('ZRANGEBYSCORE', key.timers, '-inf', now, 'LIMIT', '0', BATCH_JOBS)
  if #timers > 0 then
    load_rules().fire_timers(timers)
  end
  local ids = call('ZRANGEBYSCORE', key.scheduled, '-inf', now, 'LIMIT', '0', BATCH_JOBS)
  if #ids == 0 then
    return
  end
  call('ZREMRANGEBYRANK', key.scheduled, 0, #ids - 1)
  if rules or records_of(ids) then
    return load_rules().offer_all(ids)
  end
  for i = 1, #ids do
    make_ready(ids[i])
  end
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

  local function keep(ids)
    local n = #taken
    if n == 0 then
      taken = ids
    else
      for i = 1, #ids do
        taken[n + i] = ids[i]
      end
    end
    for i = 1, weigh and #ids or 0 do
      bytes = bytes - (call('HSTRLEN', key.bodies, ids[i]) - STAMP)
    end
  end

  for _, shelf in ipairs(demand.shelves) do
    local left = shelf.count
    while min(left, wanted()) > 0 do
      local ids, visited = load_rules().gate_shelved(shelf.name, min(left, wanted()))
      left, visits = visited > 0 and left - visited or 0, visits - visited
      keep(ids)
    end
  end

  local priority = 0
  while wanted() > 0 do
    if rules then
      rules.release_stirred()
    end
    priority = min(priority, write_ready())
    if priority > 3 then
      break
    end
    local want = wanted()
    local ids = call('LPOP', READY[priority], want)
    local popped = ids and #ids or 0
    if popped > 0 then
      count(POPPED[priority], popped)
      visits = visits - popped
      keep((rules or (meta.tombstones or 0) > 0 or records_of(ids)) and load_rules().gate_ready(ids) or ids)
    end
    if popped < want then
      priority = priority + 1
    end
  end
  return taken
end

local function bodies_of(ids)
  return #ids > 0 and call('HMGET', key.bodies, unpack(ids)) or {}
end

-- Returns the claim's entry in `held`, its ids, and their bodies. `seen` is its lane's last number.
local function claim(demand, seen)
  if seen >= demand.number then
    local entry = with_prefix(key.held, demand.claim, 1)[1] or demand.claim
    local ids = split_ids(entry, CLAIM_NAME + 1)
    load_rules().load(ids)
    return entry, ids, bodies_of(ids)
  end
  call('HSET', key.lanes, demand.lane, demand.number)

  local ids = setting('paused') == 0 and take(demand) or {}
  local bodies = bodies_of(ids)
  for i = 1, #ids do
    if not bodies[i] then
      ids, bodies = load_rules().without_dangling(ids, bodies)
      break
    end
  end
  if #ids == 0 then
    return demand.claim, ids, bodies
  end
  ids[0] = demand.claim
  local entry = table.concat(ids, '', 0)
  call('ZADD', key.held, '0', entry)
  count('running', #ids)
  note_waits(ids, bodies)
  return entry, ids, bodies
end

