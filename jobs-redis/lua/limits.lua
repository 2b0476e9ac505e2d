-- Keys: concurrency, rate, order and fairness.
--
-- A keyed job that is due waits in its key's line, and is released to the ready list only when the
-- key has room. So a key's backlog is never in another's way, and nothing polls for room. The
-- claim checks again, and it alone counts: limits change, and a rate is about when jobs start.
--
-- A key's state counts its jobs that are `waiting`, `queued` and `running`. `head` is the job that an
-- ordered key belongs to, `hold` the end of a hold, and `log` the starts within the rate's window,
-- which add up to `used`. A key with none of these is deleted.

local KEY_STATE = '>c16i4i4i4I6I6i4Bc0Hc0'
local UNLIMITED = math.huge
local keys, parsed_limits = {}, {}
-- The keys that may have gained room, in order, and all that have changed. A key's `stirred` is 0 if
-- it is in neither, 1 if it has changed, and 2 if it is in both.
local stirred, changed_keys = {}, {}
local releases_left = 2 * BATCH_JOBS
local unlined = {}

local function parse_limits(packed)
  local limits = parsed_limits[packed]
  if not limits then
    local concurrency, rate, window, order, fair = struct_unpack('>I4I4I6BB', packed)
    limits = {
      concurrency = concurrency > 0 and concurrency or nil,
      rate = rate > 0 and rate or nil,
      window = window,
      ordered = order > 0,
      blocks = order > 1,
      fair = fair > 1,
    }
    parsed_limits[packed] = limits
  end
  return limits
end

-- Works out the limits in force: the jobs' own, under an operator's.
local function apply_limits(k)
  local own = parse_limits(k.limits)
  if k.override then
    local set = parse_limits(k.override)
    own = {
      concurrency = set.concurrency or own.concurrency,
      rate = set.rate or own.rate,
      window = set.rate and set.window or own.window,
      ordered = own.ordered,
      fair = own.fair,
    }
  end
  k.rule = own
end

local function remember_key(name, state, override)
  local limits, waiting, queued, running, head, hold, timer, used, log = NO_LIMITS, 0, 0, 0, '', 0, 0, 0, ''
  if state then
    limits, waiting, queued, running, hold, timer, used, head, log = struct_unpack(KEY_STATE, state)
  end
  local k = {
    name = name, limits = limits, waiting = waiting, queued = queued, running = running, head = head,
    hold = hold, timer = timer, used = used, log = log, started = 0, override = override,
    rule = parsed_limits[limits], stored = state, stirred = 0, ahead = false,
  }
  if override or not k.rule then
    apply_limits(k)
  end
  keys[name] = k
  return k
end

local function key_named(name)
  return keys[name] or remember_key(name, call('HGET', key.keys, name), call('HGET', key.overrides, name))
end

-- Reads many keys at once. The list may have repeats, and `false`.
local function read_keys(wanted)
  local names, n = {}, 0
  for i = 1, #wanted do
    local name = wanted[i]
    if name and keys[name] == nil then
      n = n + 1
      names[n], keys[name] = name, false
    end
  end
  if n > 0 then
    local states = call('HMGET', key.keys, unpack(names))
    local overrides = call('EXISTS', key.overrides) == 1 and call('HMGET', key.overrides, unpack(names)) or {}
    for i = 1, n do
      remember_key(names[i], states[i], overrides[i])
    end
  end
end

local function stir(k)
  if k.stirred < 2 then
    if k.stirred == 0 then
      changed_keys[#changed_keys + 1] = k
    end
    k.stirred, stirred[#stirred + 1] = 2, k
  end
end

-- How many more starts the rate allows now. An entry of the log is a count and the time of the last
-- of them, so it can only be forgotten late, never early.
local function tokens(k)
  while k.log ~= '' do
    local at, starts = struct_unpack('>I6I4', k.log)
    if at + k.rule.window >= now then
      break
    end
    k.log, k.used = sub(k.log, 11), k.used - starts
  end
  return k.rule.rate and k.rule.rate - k.used or UNLIMITED
end

-- Starts that are close together share an entry, which bounds the log whatever the rate.
local function log_starts(k)
  local slot, starts = math.ceil(k.rule.window / RATE_SLOTS), k.started
  if k.log ~= '' then
    local at, earlier = struct_unpack('>I6I4', k.log, #k.log - 9)
    if math.floor(at / slot) == math.floor(now / slot) then
      k.log, starts = sub(k.log, 1, -11), starts + earlier
    end
  end
  k.log = k.log .. struct.pack('>I6I4', now, starts)
end

-- How many more of its jobs the key may have in the ready lists. With one, fair keys take turns.
local function room(k)
  local rule = k.rule
  if k.hold > now or (rule.ordered and (k.head ~= '' or k.queued + k.running > 0)) then
    return 0
  end
  local most = (rule.ordered or rule.fair) and 1 or KEY_QUEUED
  return min(most, (rule.concurrency or UNLIMITED) - k.running, tokens(k)) - k.queued
end

local function line_entry(job)
  local rank = parse_limits(job.limits).ordered and 0 or priority_of(job.id)
  return name_prefix(job.key) .. struct.pack('>BI6', rank, job.turn) .. job.id
end

-- Entries are removed together, and before the set is next read or added to.
local function write_lines()
  if #unlined > 0 then
    call_all('ZREM', key.lines, unlined)
    unlined = {}
  end
end

local function park(k, job)
  write_lines()
  call('ZADD', key.lines, 0, line_entry(job))
  k.waiting, k.ahead = k.waiting + 1, false
  -- Its turn is the oldest in the line, which keeps its place as well as being the head does.
  if k.head == job.id then
    k.head = ''
  end
end

local function is_parked(job)
  write_lines()
  return job.key and job.turn and call('ZSCORE', key.lines, line_entry(job)) and true
end

local function unpark(job)
  local k = key_named(job.key)
  call('ZREM', key.lines, line_entry(job))
  k.waiting, k.ahead = k.waiting - 1, false
  stir(k)
end

local function release(k, id, in_front)
  k.queued = k.queued + 1
  if k.rule.ordered then
    k.head = id
  end
  make_ready(id, in_front)
end

-- Releases the first `wanted` jobs of a key's line. A key that comes round again in one script reads
-- further ahead each time: `k.ahead` is the entries read, with the number taken at index 0.
local function release_from_line(k, wanted)
  local ahead, n = k.ahead, #unlined
  for left = wanted, 1, -1 do
    local entry = ahead and ahead[ahead[0] + 1]
    if not entry then
      local prefix = name_prefix(k.name)
      local from, limit = '[' .. prefix, left
      if ahead then
        from, limit = '(' .. ahead[ahead[0]], math.max(left, 4 * ahead[0])
      end
      ahead = call('ZRANGEBYLEX', key.lines, from, '(' .. prefix .. AFTER_ALL, 'LIMIT', '0', limit == 1 and '1' or limit)
      entry = ahead[1]
      if not entry then
        k.waiting, k.ahead = 0, false
        return
      end
      ahead[0], k.ahead = 0, ahead
    end
    n = n + 1
    ahead[0], unlined[n], k.waiting = ahead[0] + 1, entry, k.waiting - 1
    release(k, sub(entry, -16))
  end
end

-- Releases what the stirred keys have room for. Past the script's allowance each releases one job,
-- whose claim stirs it again.
local function release_stirred()
  for i = 1, #stirred do
    local k = stirred[i]
    k.stirred, stirred[i] = 1, nil
    local wanted = k.waiting > 0 and min(k.waiting, room(k), releases_left > 1 and releases_left or 1) or 0
    if wanted > 0 then
      releases_left = releases_left - wanted
      release_from_line(k, wanted)
    end
  end
end

-- The newest job's limits are the key's. So are any job's, if the key was deleted while it was away.
local function limited_key(job)
  local k = key_named(job.key)
  if k.limits ~= job.limits and (not job.turn or k.limits == NO_LIMITS) then
    k.limits = job.limits
    apply_limits(k)
  end
  return k
end

-- Admit: a keyed job is due.
local function offer_to_key(job, in_front)
  local k = limited_key(job)
  take_turn(job)
  local first = k.waiting == 0 or k.head == job.id
  if k.head == job.id then
    k.head = ''
  end
  if first and room(k) > 0 then
    release(k, job.id, in_front)
  else
    park(k, job)
  end
  stir(k)
end

-- Gate: takes a permit for a job that has left the ready list, or else a shelf. If this fails, the
-- caller parks the job.
local function start_under_key(k, id, was_ready)
  local rule = k.rule
  if was_ready then
    k.queued = k.queued - 1
  end
  if k.stirred < 2 then
    stir(k)
  end
  if k.hold > now or k.running >= (rule.concurrency or UNLIMITED) then
    return false
  elseif rule.ordered and (k.running > 0 or (k.head ~= '' and k.head ~= id)) then
    return false
  elseif rule.rate then
    -- The log is consulted only when it matters. Forgetting old starts can only add tokens.
    if k.used >= rule.rate and tokens(k) <= 0 then
      return false
    end
    k.used, k.started = k.used + 1, k.started + 1
  end
  k.running = k.running + 1
  if rule.ordered then
    k.head = id
  end
  return true
end

-- A keyed job has left the ready list, and will not start.
local function dequeue_from_key(job)
  local k = key_named(job.key)
  k.queued = k.queued - 1
  stir(k)
end

-- A job of the key has left its claim, in whatever way.
local function stop_under_key(k)
  k.running = k.running - 1
  if k.stirred < 2 then
    stir(k)
  end
end

-- Takes a job that did not start after all off its key's rate. The first entry since `claimed` is its
-- own or an earlier one, and either way no real start is forgotten sooner.
local function refund(job, claimed)
  local k = job.key and key_named(job.key)
  if not k or claimed + k.rule.window < now then
    return
  end
  for entry = 1, #k.log, 10 do
    local at, starts = struct_unpack('>I6I4', k.log, entry)
    if at >= claimed then
      local fewer = starts > 1 and struct.pack('>I6I4', at, starts - 1) or ''
      k.log, k.used = sub(k.log, 1, entry - 1) .. fewer .. sub(k.log, entry + 10), k.used - 1
      return
    end
  end
end

local function hold_key(job, until_time)
  local k = key_named(job.key)
  k.hold = math.max(k.hold, until_time)
  stir(k)
end

-- Leave: an ordered key moves on from this job.
local function leave_key(k, id)
  if k.head == id then
    k.head = ''
    stir(k)
  end
end

-- When the key next needs attention without any job stirring it, or 0.
local function key_timer(k, busy)
  if k.hold > now then
    return k.hold
  elseif k.log == '' then
    return 0
  elseif k.waiting > 0 and tokens(k) <= k.queued then
    return struct_unpack('>I6', k.log) + k.rule.window + 1
  end
  return busy and 0 or struct_unpack('>I6', k.log, #k.log - 9) + k.rule.window + 1
end

local function write_keys()
  release_stirred()
  write_lines()
  local states, n, idle, timers, untimed = {}, 0, {}, {}, {}
  for _, k in ipairs(changed_keys) do
    local name = k.name
    local busy, timer = k.waiting > 0 or k.queued > 0 or k.running > 0 or k.head ~= '', 0
    if k.used > 0 or k.hold > now then
      tokens(k)
      if k.started > 0 then
        log_starts(k)
      end
      timer = key_timer(k, busy)
    end
    if timer > 0 and timer ~= k.timer then
      timers[#timers + 1] = timer
      timers[#timers + 1] = 'k' .. name
    elseif timer ~= k.timer then
      untimed[#untimed + 1] = 'k' .. name
    end
    if busy or timer > 0 then
      n = n + 2
      states[n - 1], states[n] = name, struct.pack(
        KEY_STATE, k.limits, k.waiting, k.queued, k.running, k.hold, timer, k.used, #k.head, k.head, #k.log, k.log)
    elseif k.stored then
      idle[#idle + 1] = name
    end
  end
  call_all('HSET', key.keys, states)
  call_all('HDEL', key.keys, idle)
  call_all('ZREM', key.timers, untimed)
  news = add_scored(key.timers, timers) or news
end
