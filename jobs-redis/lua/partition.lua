-- Begins every script but the plain enqueue: the request, the clock and the partition's own fields.
--
-- Before this come `key`, a table of the declared keys by name, and the constants that Rust and
-- Lua share. ARGV[1] is the request, a MessagePack map. Scripts answer in MessagePack too.
--
-- Two habits of Redis shape all that follows. A script that fails is not rolled back, so whatever
-- can be refused is refused before the first write. And a full server checks only a script's first
-- write, so a script that must work there begins with `begin_draining`.
--
-- Redis is slow to format a number, so commands that every exchange makes have theirs as strings.

local call, byte, sub, struct_unpack, min = redis.call, string.byte, string.sub, struct.unpack, math.min
local request = cmsgpack.unpack(ARGV[1])
local time = call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local meta = {}
do
  local fields = call('HGETALL', key.meta)
  for i = 1, #fields, 2 do
    meta[fields[i]] = tonumber(fields[i + 1])
  end
end
if meta.format and meta.format ~= FORMAT then
  return redis.error_reply('FORMAT ' .. meta.format)
end

local changed_meta = {}

local function set(field, value)
  meta[field] = value
  changed_meta[field] = true
end

local function count(field, by)
  set(field, (meta[field] or 0) + by)
  return meta[field]
end

local function setting(field)
  return meta[field] or DEFAULTS[field]
end

local function write_meta()
  local fields, n = {}, 0
  changed_meta.format, meta.format = not meta.format or nil, FORMAT
  for field in pairs(changed_meta) do
    fields[n + 1], fields[n + 2], n = field, string.format('%.0f', meta[field]), n + 2
  end
  if n > 0 then
    call('HSET', key.meta, unpack(fields))
  end
end

-- A removal is allowed on a full server, and lets the writes after it through.
local function begin_draining()
  call('DEL', key.absent)
end

-- One command for any number of arguments, or pairs of them: `unpack` takes under 8,000.
local function call_all(command, target, values)
  for first = 1, #values, 4000 do
    call(command, target, unpack(values, first, min(first + 3999, #values)))
  end
end

-- The lowest score of a sorted set.
local function first_score(target)
  return tonumber(call('ZRANGE', target, '0', '0', 'WITHSCORES')[2])
end

-- Up to `limit` members that start with `prefix`, from a set that is kept in lexical order.
local function with_prefix(target, prefix, limit)
  return call('ZRANGEBYLEX', target, '[' .. prefix, '(' .. prefix .. AFTER_ALL, 'LIMIT', '0', limit)
end

-- Splits ids that are packed end to end: under 8,000 of them.
local function split_ids(packed, first)
  local ids = { struct_unpack(string.rep('c16', (#packed - (first or 1) + 1) / 16), packed, first) }
  -- The last value is where it stopped.
  ids[#ids] = nil
  return ids
end

-- Adds pairs of a score and a member, and returns whether the lowest score has changed.
local function add_scored(target, scored)
  if #scored == 0 then
    return false
  end
  local lowest = first_score(target)
  call_all('ZADD', target, scored)
  return first_score(target) ~= lowest
end

local READY = { [0] = key.critical, key.high, key.normal, key.low }

-- How many entries have left the front of each list, so that a reader can keep its place in it.
local POPPED = { [0] = 'popped0', 'popped1', 'popped2', 'popped3' }

-- When a job was first due. A damaged body may be too short to say.
local function first_due(body)
  return #body >= STAMP and struct_unpack('>I6', body) or 0
end

local function priority_of(id)
  return byte(id, 16) % 4
end

-- `now` is rounded down, so a delay counts from the next millisecond.
local function after(delay)
  return delay > 0 and now + 1 + delay or now
end

-- A claim weighs jobs only in a partition that has had large ones.
local function note_size(size)
  if size > (meta.largest or 0) then
    set('largest', size)
  end
end

local function publish(channel, message)
  -- A user who may not publish must not fail the script halfway.
  redis.pcall('PUBLISH', string.match(key.meta, '^[^:]*') .. ':' .. channel, message)
end

-- Leaves a marker for one sleeping worker. On a cluster workers listen for new ones, and a marker that
-- is only `restored` is not new.
local function wake(restored)
  if call('ZADD', key.wake, '0', '') == 1 and CLUSTERED and not restored then
    publish('wake', key.wake)
  end
end
