-- Admits a batch of jobs.
--
-- request  number            the batch's; `key.receipt` is its producer's
--          largest           the size of the largest envelope
--          special           by index, for jobs that are not simply due now: {delay | at}
-- ARGV     then the id and the envelope of each job
-- reply    {count, listed}
--
-- Sent twice, the second gets the first's answer from the receipt. An empty batch asks for that
-- answer, and leaves a receipt that rules out a first copy which has yet to arrive.

local function answer(receipt)
  return cmsgpack.pack({ count = receipt.count, listed = meta.listed == 1 })
end

local receipt = call('GET', key.receipt)
receipt = receipt and cmsgpack.unpack(receipt)
if receipt and receipt.number >= request.number then
  -- A write, so that a WAIT on this connection covers the first copy too.
  call('PEXPIRE', key.receipt, RECEIPT_HORIZON)
  return answer(receipt.number == request.number and receipt or { count = 0 })
end

local total = (#ARGV - 1) / 2
local special = request.special
local bodies, delayed = {}, {}
local due_now = struct.pack('>I6', now)
for i = 1, total do
  local id, stamp, when = ARGV[2 * i], due_now, special[i]
  local due = when and (when.at or after(when.delay)) or now
  if when then
    stamp = struct.pack('>I6', due)
  end
  bodies[2 * i - 1], bodies[2 * i] = id, stamp .. ARGV[2 * i + 1]
  if due > now then
    delayed[#delayed + 1] = due
    delayed[#delayed + 1] = id
  else
    make_ready(id)
  end
end

-- The first write grows, so a full server refuses the batch whole.
call_all('HSET', key.bodies, bodies)
if #delayed > 0 then
  local earliest = first_score(key.scheduled)
  call_all('ZADD', key.scheduled, delayed)
  news = news or first_score(key.scheduled) ~= earliest
end
if request.largest > (meta.largest or 0) then
  set('largest', request.largest)
end
receipt = { number = request.number, count = total }
call('SET', key.receipt, cmsgpack.pack(receipt), 'PX', RECEIPT_HORIZON)
commit()
if news then
  wake()
end
return answer(receipt)
