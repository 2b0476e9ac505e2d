-- Takes one chunk of a flow. Nothing of it runs until the last, which commits the whole.
--
-- request  flow, number  chunks are numbered from 1; `key.receipt` is the flow's own
--          nodes         [{to, name, role, after, regardless, leads, needed, job}], numbered on from the last
--          edges         packed pairs of node numbers
--          commit        {batch, keep, keep_failed}
-- reply    {staged, listed}; it is not if the earlier chunks are gone
--
-- Sent twice, a chunk finds its number on the receipt.

local function answer(staged)
  return cmsgpack.pack({ staged = staged, listed = meta.listed == 1 })
end

local id, received = request.flow, tonumber(call('GET', key.receipt)) or 0
if request.number <= received then
  -- A write, so that a WAIT on this connection covers the first copy too.
  call('PEXPIRE', key.receipt, RECEIPT_HORIZON)
  return answer(true)
end
local flow = call('HGET', key.flows, id)
if request.number > received + 1 or (received > 0) ~= (flow and true) then
  return answer(false)
end
flow = flow and cmsgpack.unpack(flow)
  or {
    size = 0, largest = 0, total = 0, succeeded = 0, dead = 0, cancelled = 0,
    callbacks = 0, failed_callbacks = 0, dead_callbacks = 0,
  }

-- The first write grows, so a full server refuses the chunk whole.
call('SET', key.receipt, request.number, 'PX', RECEIPT_HORIZON)
local fields, edges = {}, {}
for i, node in ipairs(request.nodes) do
  local field, job = id .. struct.pack('>I4', flow.size), node.job
  local counted = node.role == 'callback' and 'callbacks' or 'total'
  flow.size, flow[counted] = flow.size + 1, flow[counted] + 1
  node.id, node.open, node.failed, node.verdict = job.id, node.after, 0, node.after == 0 and 'go' or 'wait'
  node.size, node.job, node.after = #job.envelope, nil, nil
  fields[4 * i - 3], fields[4 * i - 2] = field, cmsgpack.pack(node)
  fields[4 * i - 1], fields[4 * i] = field .. 'j', cmsgpack.pack(job)
end
for at = 1, #request.edges, 8 do
  edges[#edges + 1] = 0
  edges[#edges + 1] = id .. sub(request.edges, at, at + 7)
end
call_all('HSET', key.flows, fields)
call_all('ZADD', key.edges, edges)

local terms = request.commit
if terms then
  flow.committed, flow.batch, flow.keep, flow.keep_failed = now, terms.batch, terms.keep, terms.keep_failed
  call('ZREM', key.timers, 'f' .. id)
  call('ZADD', key.edges, 0, FLOW_LISTED .. id)
  post(nil, { kind = 'launch', flow = id, from = 0 })
else
  set_timer('f' .. id, now + tonumber(RECEIPT_HORIZON))
end
call('HSET', key.flows, id, cmsgpack.pack(flow))
if terms then
  sort_mail({})
end
commit()
if news then
  wake()
end
return answer(true)
