-- Reads a page of the jobs in one state. It writes nothing.
--
-- request  state   or nothing for every job that is not on record as finished, in no order
--          source, at, after  the mark where the last page ended
--          limit   the most entries to look at
--          whole   whether envelopes are wanted whole
-- reply    {items: [[id, job]], next: a mark}
--
-- A state has one or more sources. Each gives up to `limit` entries from past a mark, as
-- {id, at, after}, where the last two are the entry's own mark. A scan also returns its next cursor,
-- and how many entries it passed over.

local bytes = BATCH_BYTES / 2

local function ready_list(priority)
  return function(at, _, limit)
    -- Jobs can go back to the front, so positions start far from zero.
    local front, entries = 2 ^ 40 + (meta[POPPED[priority]] or 0), {}
    local first = math.max(at - front, 0)
    for i, id in ipairs(call('LRANGE', READY[priority], first, first + limit - 1)) do
      entries[i] = { id = id, at = front + first + i, is_listed = true }
    end
    return entries
  end
end

-- Lua compares strings by the server's locale.
local function is_before(a, b)
  for i = 1, 16 do
    if byte(a, i) ~= byte(b, i) then
      return (byte(a, i) or 0) < (byte(b, i) or 0)
    end
  end
  return false
end

-- How many members come before this one, which may have gone. A million can share a score.
local function rank_in(target, score, id)
  local low, high = call('ZCOUNT', target, '-inf', score - 1), call('ZCOUNT', target, '-inf', score)
  while low < high do
    local middle = math.floor((low + high) / 2)
    if is_before(call('ZRANGE', target, middle, middle)[1], id) then
      low = middle + 1
    else
      high = middle
    end
  end
  return low
end

local function by_rank(command, target, first, last)
  local entries, scored = {}, first <= last and call(command, target, first, last, 'WITHSCORES') or {}
  for i = 1, #scored, 2 do
    entries[#entries + 1] = { id = scored[i], at = tonumber(scored[i + 1]), after = scored[i] }
  end
  return entries
end

local function scheduled(due)
  return function(at, after, limit)
    local first, border = 0, call('ZCOUNT', key.scheduled, '-inf', now)
    if after ~= '' then
      first = rank_in(key.scheduled, at, after) + (tonumber(call('ZSCORE', key.scheduled, after)) == at and 1 or 0)
    end
    first = due and first or math.max(first, border)
    return by_rank('ZRANGE', key.scheduled, first, min(first + limit, due and border or math.huge) - 1)
  end
end

local function newest_first(target)
  return function(at, after, limit)
    local first = after ~= '' and call('ZCARD', target) - rank_in(target, at, after) or 0
    return by_rank('ZREVRANGE', target, first, first + limit - 1)
  end
end

local function lexical(target)
  return function(_, after, limit)
    local entries = call('ZRANGEBYLEX', target, '(' .. after, '+', 'LIMIT', 0, limit)
    for i, entry in ipairs(entries) do
      entries[i] = { id = sub(entry, -16), at = 0, after = entry }
    end
    return entries
  end
end

-- The mark is a claim's name, and how many of its jobs have been shown.
local function held(at, after, limit)
  local entries = {}
  while #entries < limit do
    local claim = call('ZRANGEBYLEX', key.held, '[' .. after, '+', 'LIMIT', 0, 1)[1]
    if not claim then
      break
    end
    local name = sub(claim, 1, CLAIM_NAME)
    local shown = name == after and at or 0
    for i = shown + 1, min((#claim - CLAIM_NAME) / 16, shown + limit - #entries) do
      local id = sub(claim, CLAIM_NAME + 16 * i - 15, CLAIM_NAME + 16 * i)
      entries[#entries + 1] = { id = id, at = i, after = name, holder = sub(name, 1, 16) }
    end
    after = name .. AFTER_ALL
  end
  return entries
end

local function scan(target, wanted)
  return function(at, _, limit)
    local most = min(limit, math.ceil(bytes / math.max(meta.largest or 0, 1)))
    local page, entries = call('HSCAN', target, string.format('%.0f', at), 'COUNT', most), {}
    for i = 1, #page[2], 2 do
      if wanted(page[2][i], page[2][i + 1]) then
        entries[#entries + 1] = { id = page[2][i] }
      else
        bytes = bytes - #page[2][i + 1]
      end
    end
    return entries, tonumber(page[1]), #page[2] / 2 - #entries
  end
end

local blocked = scan(key.records, function(id, record)
  return string.find(record, 'verdict', 1, true) and remember(id, record).verdict
end)

local sources = ({
  ready = { ready_list(0), ready_list(1), ready_list(2), ready_list(3), scheduled(true) },
  scheduled = { scheduled(false) },
  waiting = { lexical(key.shelved), lexical(key.lines), (meta.blocked or 0) > 0 and blocked or nil },
  running = { held },
  dead = { newest_first(key.dead) },
  succeeded = { newest_first(key.finished) },
  cancelled = { newest_first(key.finished) },
  unknown = {},
})[request.state] or {
  scan(key.bodies, function(id)
    return not call('ZSCORE', key.finished, id)
  end),
}

local found = {}

local function visit(entry)
  local id = entry.id
  local record = call('HGET', key.records, id) or call('HGET', key.endings, id)
  local job = remember(id, record)
  local state = job.state or request.state
  if not state or (entry.is_listed and (meta.tombstones or 0) > 0 and call('HEXISTS', key.tombstones, id) == 1) then
    state = locate(job) or 'ready'
    bytes = bytes - searched / 16
    searched = 0
  end
  local body = state == (request.state or state) and call('HGET', key.bodies, id)
  bytes = bytes - #(record or '') - #(body or '')
  local info = body and describe(job, state, request.whole and body or sub(body, 1, STAMP + LISTED_BYTES))
  if info and info.state == (request.state or info.state) then
    info.errors, info.result, info.logs = job.errors and { job.errors[#job.errors] }, nil, nil
    info.holder = entry.holder
    found[#found + 1] = { id, info }
  end
end

local source, at, after, left = request.source, request.at, request.after, request.limit
while sources[source + 1] and left > 0 and bytes > 0 do
  local entries, cursor, passed = sources[source + 1](at, after, left)
  local is_spent = cursor == 0 or (not cursor and #entries < left)
  for _, entry in ipairs(entries) do
    if bytes <= 0 and not cursor then
      is_spent = false
      break
    end
    visit(entry)
    at, after, left = entry.at, entry.after or '', left - 1
  end
  if is_spent then
    source, at, after = source + 1, 0, ''
  elseif cursor then
    at, left = cursor, left - math.max(passed, 1)
  end
end
return cmsgpack.pack({ items = found, next = sources[source + 1] and { source = source, at = at, after = after } })
