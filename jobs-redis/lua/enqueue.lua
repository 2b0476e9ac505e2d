-- Admits a batch of jobs: the second half, for rules, a maximum length and schedules.

local change = request.schedule
if change and call('HGET', key.schedules, change.name) ~= (change.expected or false) then
  return answer({ count = 0 })
end

if total > 0 or not change then
  -- The first write grows, so a full server refuses the batch whole.
  call('HSET', key.meta, 'format', FORMAT)
else
  begin_draining()
end

if change and change.entry then
  call('HSET', key.schedules, change.name, change.entry)
  news = add_scored(key.ticks, { change.due, change.name })
elseif change then
  call('HDEL', key.schedules, change.name)
  call('ZREM', key.ticks, change.name)
end

-- Only producers can be told to wait: ticks have nobody to tell. Each shard has an equal part.
local most = request.number and math.ceil(setting('max_len') / (meta.shards or 1)) or 0

local function is_full()
  return most > 0 and call('HLEN', key.bodies) - call('ZCARD', key.dead) - call('ZCARD', key.finished) >= most
end

local new_jobs, names, exceptions = {}, {}, {}
for i = 1, total do
  new_jobs[i] = special[i] or { delay = 0 }
  names[i] = new_jobs[i].key or false
end
read_keys(names)
for i, new in ipairs(new_jobs) do
  new.id, new.envelope = ARGV[2 * i], ARGV[2 * i + 1]
  local admission = admit(new, { full = is_full(), returnable = request.number })
  exceptions[#exceptions + 1] = admission and { i - 1, admission }
end

commit()
if news then
  wake()
end
return acknowledge(exceptions)
