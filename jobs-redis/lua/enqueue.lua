-- Admits a batch of jobs, each with its rules.
--
-- request  number    a producer's batch; `key.receipt` is that producer's
--          schedule  or {name, expected, entry, due}: ticks, and a change to their schedule
--          special   by index, for jobs that are not simply due now: {delay | at, and any rules}
--          shards    how many the producer believes the queue to have
-- ARGV     then the id and the envelope of each job
-- reply    {count, exceptions: [[index, admission]], listed, bounded}
--
-- Sent twice, a producer's batch gets the first answer from its receipt. An empty batch asks for that
-- answer, and leaves a receipt that rules out a first copy which has yet to arrive. Ticks are
-- skipped unless their schedule is as expected, which it no longer is. With neither a number nor a
-- schedule it is one job in an application's own transaction, and is skipped while it is on record.

local total, special = (#ARGV - 1) / 2, request.special

local function answer(receipt)
  return cmsgpack.pack({
    count = receipt.count,
    exceptions = receipt.exceptions,
    listed = meta.listed == 1,
    bounded = setting('max_len') > 0,
  })
end

local function acknowledge(exceptions)
  local receipt = { number = request.number, count = total, exceptions = exceptions }
  if request.number then
    call('SET', key.receipt, cmsgpack.pack(receipt), 'PX', RECEIPT_HORIZON)
  end
  return answer(receipt)
end

if request.number then
  local receipt = call('GET', key.receipt)
  receipt = receipt and cmsgpack.unpack(receipt)
  if receipt and receipt.number >= request.number then
    -- A write, so that a WAIT on this connection covers the first copy too.
    call('PEXPIRE', key.receipt, RECEIPT_HORIZON)
    return answer(receipt.number == request.number and receipt or { count = 0 })
  end
end

if request.number and total > 0 and request.shards ~= (meta.shards or 1) then
  local moved = {}
  for i = 1, total do
    moved[i] = { i - 1, 'moved' }
  end
  return acknowledge(moved)
end

local change = request.schedule
if change and call('HGET', key.schedules, change.name) ~= (change.expected or false) then
  return answer({ count = 0 })
elseif not (change or request.number) and call('HEXISTS', key.bodies, ARGV[2]) == 1 then
  return answer({ count = 1 })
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

-- Only producers can be told to wait: the others have nobody to tell. Each shard has an equal part.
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
