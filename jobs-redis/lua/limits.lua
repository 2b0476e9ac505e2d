-- Keys: concurrency, rate, order and fairness.
--
-- A keyed job that is due waits in its key's line, and is released to the ready list only when the
-- key has room. So a key's backlog is never in another's way, and nothing is looked at twice. The
-- claim checks again, and it alone counts: limits change, and a rate is about when jobs start.
--
-- A key's state counts its jobs that are `waiting`, `queued` and `running`. `head` is the job that an
-- ordered key belongs to, `hold` the end of a hold, and `log` the starts within the rate's window,
-- which add up to `used`. A key with none of these is deleted.

local keys, parsed_limits = {}, {}
-- The keys that may have gained room, in order, and all that have changed.
local stirred, changed_keys = {}, {}
local releases_left = 2 * BATCH_JOBS
local unlined = {}

local function parse_limits(packed)
  local limits = parsed_limits[packed]
  if not limits then
    local concurrency, rate, window, order, fair = struct.unpack('>I4I4I6BB', packed)
    limits = {
      concurrency = concurrency > 0 and concurrency or nil,
      rate = rate > 0 and rate or nil,
      window = window,
      ordered = order > 0,
      blocks = order > 1,
      fair = fair > 0,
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
    limits, waiting, queued, running, head, hold, timer, used, log = cmsgpack.unpack(state)
  end
  local k = {
    name = name, limits = limits, waiting = waiting, queued = queued, running = running, head = head,
    hold = hold, timer = timer, used = used, log = log, started = 0, override = override, rule = false,
    stored = state, stirred = false,
  }
  apply_limits(k)
  keys[name] = k
  return k
end

local function key_named(name)
  return keys[name] or remember_key(name, call('HGET', key.keys, name), call('HGET', key.overrides, name))
end

-- Reads the keys of many jobs at once.
local function read_keys(of_jobs)
  local names, wanted = {}, {}
  for _, job in ipairs(of_jobs) do
    local name = job.key
    if name and not keys[name] and not wanted[name] then
      names[#names + 1], wanted[name] = name, true
    end
  end
  if #names > 0 then
    local states = call('HMGET', key.keys, unpack(names))
    local overrides = call('EXISTS', key.overrides) == 1 and call('HMGET', key.overrides, unpack(names)) or {}
    for i = 1, #names do
      remember_key(names[i], states[i], overrides[i])
    end
  end
end

local function stir(k)
  if not k.stirred then
    k.stirred, stirred[#stirred + 1], changed_keys[k] = true, k, true
  end
end

-- How many more starts the rate allows now. An entry of the log is a count and the time of the last
-- of them, so it can only be forgotten late, never early.
local function tokens(k)
  while k.log ~= '' do
    local at, starts = struct.unpack('>I6I4', k.log)
    if at + k.rule.window >= now then
      break
    end
    k.log, k.used = string.sub(k.log, 11), k.used - starts
  end
  return k.rule.rate and k.rule.rate - k.used or math.huge
end

-- Starts that are close together share an entry, which bounds the log whatever the rate.
local function log_starts(k)
  local slot, starts = math.ceil(k.rule.window / RATE_SLOTS), k.started
  if k.log ~= '' then
    local at, earlier = struct.unpack('>I6I4', k.log, #k.log - 9)
    if math.floor(at / slot) == math.floor(now / slot) then
      k.log, starts = string.sub(k.log, 1, -11), starts + earlier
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
  return math.min(most, (rule.concurrency or math.huge) - k.running, tokens(k)) - k.queued
end

local function line_entry(job)
  local rank = parse_limits(job.limits).ordered and 0 or priority_of(job.id)
  return name_prefix(job.key) .. struct.pack('>BI6', rank, job.turn) .. job.id
end

-- Entries are removed together, and before the set is next read or added to.
local function write_lines()
  call_all('ZREM', key.lines, unlined)
  unlined = {}
end

local function park(k, job)
  if #unlined > 0 then
    write_lines()
  end
  call('ZADD', key.lines, 0, line_entry(job))
  k.waiting, k.ahead, k.cursor = k.waiting + 1, nil, nil
  -- Its turn is the oldest in the line, which keeps its place as well as being the head does.
  if k.head == job.id then
    k.head = ''
  end
end

local function is_parked(job)
  if #unlined > 0 then
    write_lines()
  end
  return job.key and job.turn and call('ZSCORE', key.lines, line_entry(job)) and true
end

local function unpark(job)
  local k = key_named(job.key)
  call('ZREM', key.lines, line_entry(job))
  k.waiting, k.ahead, k.cursor = k.waiting - 1, nil, nil
  stir(k)
end

local function release(k, id, in_front)
  k.queued = k.queued + 1
  if k.rule.ordered then
    k.head = id
  end
  make_ready(id, in_front)
end

-- Takes the first entry of a line, of which `wanted` are about to be taken. A key that comes round
-- again in one script reads further ahead each time.
local function next_in_line(k, wanted)
  local entry = k.ahead and k.ahead[k.next]
  if not entry then
    local prefix = name_prefix(k.name)
    local from = k.cursor and '(' .. k.cursor or '[' .. prefix
    local limit = math.max(wanted, k.ahead and 4 * #k.ahead or 0)
    k.ahead, k.next = call('ZRANGEBYLEX', key.lines, from, '(' .. prefix .. AFTER_ALL, 'LIMIT', 0, limit), 1
    entry = k.ahead[1]
  end
  k.next, k.cursor, unlined[#unlined + 1] = k.next + 1, entry, entry
  return entry
end

-- Releases what the stirred keys have room for. Past the script's allowance each releases one job,
-- whose claim stirs it again.
local function release_stirred()
  for _, k in ipairs(stirred) do
    k.stirred = false
    local wanted = k.waiting > 0 and math.min(k.waiting, room(k), math.max(releases_left, 1)) or 0
    for left = wanted, 1, -1 do
      local entry = next_in_line(k, left)
      if not entry then
        k.waiting = 0
        break
      end
      k.waiting, releases_left = k.waiting - 1, releases_left - 1
      release(k, string.sub(entry, -16))
    end
  end
  stirred = {}
end

-- Admit: a keyed job is due. The newest job's limits are the key's.
local function offer_to_key(job, in_front)
  local k = key_named(job.key)
  if k.limits ~= job.limits and (not job.turn or k.limits == NO_LIMITS) then
    k.limits = job.limits
    apply_limits(k)
  end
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

-- A keyed job has left the ready list.
local function dequeue_from_key(job)
  local k = key_named(job.key)
  k.queued = k.queued - 1
  stir(k)
end

-- Gate: takes a permit for the job, or parks it.
local function start_under_key(job)
  local k = key_named(job.key)
  local rule = k.rule
  stir(k)
  local out_of_turn = rule.ordered and (k.running > 0 or (k.head ~= '' and k.head ~= job.id))
  if out_of_turn or k.hold > now or k.running >= (rule.concurrency or math.huge) or tokens(k) <= 0 then
    park(k, job)
    return false
  end
  k.running = k.running + 1
  if rule.ordered then
    k.head = job.id
  end
  if rule.rate then
    k.used, k.started = k.used + 1, k.started + 1
  end
  return true
end

-- A keyed job has stopped running, in whatever way.
local function stop_under_key(job)
  local k = key_named(job.key)
  k.running = k.running - 1
  stir(k)
end

local function hold_key(job, until_time)
  local k = key_named(job.key)
  k.hold = math.max(k.hold, until_time)
  stir(k)
end

-- Leave: an ordered key moves on from this job.
local function leave_key(job)
  local k = key_named(job.key)
  if k.head == job.id then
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
    return struct.unpack('>I6', k.log) + k.rule.window + 1
  end
  return busy and 0 or struct.unpack('>I6', k.log, #k.log - 9) + k.rule.window + 1
end

local function write_keys()
  release_stirred()
  write_lines()
  local states, idle, timers, untimed = {}, {}, {}, {}
  for k in pairs(changed_keys) do
    tokens(k)
    if k.started > 0 then
      log_starts(k)
    end
    local busy = k.waiting > 0 or k.queued > 0 or k.running > 0 or k.head ~= ''
    local timer = key_timer(k, busy)
    if timer > 0 and timer ~= k.timer then
      timers[#timers + 1] = timer
      timers[#timers + 1] = 'k' .. k.name
    elseif timer ~= k.timer then
      untimed[#untimed + 1] = 'k' .. k.name
    end
    if busy or timer > 0 then
      states[#states + 1] = k.name
      states[#states + 1] =
        cmsgpack.pack(k.limits, k.waiting, k.queued, k.running, k.head, k.hold, timer, k.used, k.log)
    elseif k.stored then
      idle[#idle + 1] = k.name
    end
  end
  call_all('HSET', key.keys, states)
  call_all('HDEL', key.keys, idle)
  call_all('ZREM', key.timers, untimed)
  news = add_scored(key.timers, timers) or news
end
