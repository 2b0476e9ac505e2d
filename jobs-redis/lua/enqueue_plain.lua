-- Admits a batch of jobs: the first half, which is all that a producer's plain jobs need.
--
-- request  number    a producer's batch; `key.receipt` is that producer's
--          schedule  or {name, expected, entry, due}: ticks, and a change to their schedule
--          special   by index, for jobs that are not simply due now: {delay | at, and any rules}
--          shards    how many the producer believes the queue to have
--          ruled     whether any job has rules
--          largest   the size of the largest envelope
-- ARGV     then the id and the envelope of each job
-- reply    {count, exceptions: [[index, admission]], listed}
--
-- Sent twice, a producer's batch gets the first answer from its receipt. An empty batch asks for that
-- answer, and leaves a receipt that rules out a first copy which has yet to arrive. Ticks are
-- skipped unless their schedule is as expected, which it no longer is.

local total, special = (#ARGV - 1) / 2, request.special

local function answer(receipt)
  return cmsgpack.pack({ count = receipt.count, exceptions = receipt.exceptions, listed = meta.listed == 1 })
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

if request.number and not request.ruled and setting('max_len') == 0 then
  local bodies, delayed, ready = {}, {}, {}
  local due_now = struct.pack('>I6', now)
  for i = 1, total do
    local id, stamp, due, when = ARGV[2 * i], due_now, now, special[i]
    if when then
      due = when.at or after(when.delay)
      stamp = struct.pack('>I6', due)
    end
    bodies[2 * i - 1], bodies[2 * i] = id, stamp .. ARGV[2 * i + 1]
    if due > now then
      delayed[#delayed + 1] = due
      delayed[#delayed + 1] = id
    else
      local list = READY[priority_of(id)]
      local ids = ready[list] or {}
      ready[list], ids[#ids + 1] = ids, id
    end
  end

  -- The first write grows, so a full server refuses the batch whole.
  call_all('HSET', key.bodies, bodies)
  for list, ids in pairs(ready) do
    call_all('RPUSH', list, ids)
  end
  if add_scored(key.scheduled, delayed) or next(ready) then
    wake()
  end
  note_size(request.largest)
  write_meta()
  return acknowledge()
end
