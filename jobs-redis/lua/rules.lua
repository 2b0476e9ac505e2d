-- What an exchange does for timers, shelves and jobs that have a record.
--
-- This ends `load_rules`, a function around all the modules that it uses. Lua makes every function of a
-- script anew at each call, which would be most of the cost of a small exchange of plain jobs.

local function fire_timers(timers)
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

local function offer_all(ids)
  load(ids)
  for i = 1, #ids do
    if jobs[ids[i]] then
      offer(jobs[ids[i]])
    else
      make_ready(ids[i])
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

-- Returns those that may run, of ids that come from a ready list.
local function gate_ready(ids)
  ids = without_tombstones(ids)
  local names, records = load(ids, true)
  if not (records or next(jobs)) then
    return ids
  end
  local passed = {}
  for i = 1, #ids do
    local id = ids[i]
    if jobs[id] then
      passed[#passed + 1] = gate(jobs[id], true) and id or nil
    elseif names[i] and not start_under_key(keys[names[i]], id, true) then
      park(keys[names[i]], remember(id, records[i]))
    else
      passed[#passed + 1] = id
    end
  end
  return passed
end

-- Takes jobs off a shelf. Returns those that may run, and how many it took.
local function gate_shelved(shelf, most)
  local entries, taken, passed = with_prefix(key.shelved, name_prefix(shelf), most), {}, {}
  for i, entry in ipairs(entries) do
    taken[i] = fetch(sub(entry, -16))
    -- From the entry, so that it goes even if the record has been evicted.
    taken[i].shelf, taken[i].turn = shelf, struct_unpack('>I6', entry, #entry - 21)
    unshelve(taken[i])
  end
  for _, job in ipairs(taken) do
    passed[#passed + 1] = gate(job, false) and job.id or nil
  end
  return passed, #entries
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

rules = {
  apply_outcomes = apply_outcomes,
  commit = commit,
  fire_timers = fire_timers,
  gate_ready = gate_ready,
  gate_shelved = gate_shelved,
  load = load,
  offer_all = offer_all,
  own_mail = own_mail,
  release_stirred = release_stirred,
  sort_mail = sort_mail,
  without_dangling = without_dangling,
}
return rules
