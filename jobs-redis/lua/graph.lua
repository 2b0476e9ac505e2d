-- Reads a part of a flow's graph. It writes nothing.
--
-- request  flow
--          ranges  [[first, past]]: the numbers of the nodes, in order
-- reply    nil, or {status, is_batch, size, nodes, edges}, with the edges among those nodes

local id = request.flow
local flow = call('HGET', key.flows, id)
flow = flow and cmsgpack.unpack(flow)
if not (flow and flow.committed) then
  return cmsgpack.pack(nil)
end

local nodes, edges = {}, {}
for _, range in ipairs(request.ranges) do
  for number = range[1], min(range[2], flow.size) - 1 do
    local field = id .. struct.pack('>I4', number)
    local node = call('HGET', key.flows, field)
    node = node and cmsgpack.unpack(node)
    nodes[#nodes + 1] = node and {
      number = number, to = node.to, id = node.id, name = node.name, open = node.open,
      is_callback = node.role == 'callback',
      state = node.state or (node.verdict == 'go' and 'running' or 'waiting'),
    } or nil
    for _, ends in ipairs(node and node.leads and request.ranges or {}) do
      local from, to = '[' .. field .. struct.pack('>I4', ends[1]), '(' .. field .. struct.pack('>I4', ends[2])
      for _, edge in ipairs(call('ZRANGEBYLEX', key.edges, from, to, 'LIMIT', 0, GRAPH_EDGES - #edges)) do
        edges[#edges + 1] = { number, (struct_unpack('>I4', edge, 21)) }
      end
    end
  end
end
return cmsgpack.pack({ status = status_of(flow), is_batch = flow.batch or false, size = flow.size, nodes = nodes, edges = edges })
