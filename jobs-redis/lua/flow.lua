-- Reads a flow. It writes nothing.
--
-- request  flow
--          results  packed numbers of the nodes whose results are wanted
--          from     or the number of the first node to list
-- reply    for results, false or a list of those of the first nodes: as many as fit
--          otherwise nil or {status, nodes: [[to, id, state]], next}

local id = request.flow
local flow = call('HGET', key.flows, id)
flow = flow and cmsgpack.unpack(flow)
if not (flow and flow.committed) then
  return not request.results and cmsgpack.pack(nil)
end

if request.results then
  local fields = {}
  for i = 1, min(#request.results / 4, math.ceil(BATCH_BYTES / math.max(flow.largest, 1))) do
    fields[i] = id .. sub(request.results, 4 * i - 3, 4 * i) .. 'r'
  end
  return call('HMGET', key.flows, unpack(fields))
end

local nodes, stop = {}, request.from and min(flow.size, request.from + BATCH_JOBS)
for number = request.from or 0, (stop or 0) - 1 do
  local node = call('HGET', key.flows, id .. struct.pack('>I4', number))
  if node then
    node = cmsgpack.unpack(node)
    nodes[#nodes + 1] = { node.to, node.id, node.state or (node.verdict == 'go' and 'running' or 'waiting') }
  end
end
return cmsgpack.pack({
  status = status_of(flow),
  nodes = nodes,
  next = stop and stop < flow.size and stop or nil,
})
