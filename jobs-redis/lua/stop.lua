-- Cancels a flow.
--
-- request  flow
-- reply    acted
--
-- Sent twice, the second finds it stopped.

local flow = call('HGET', key.flows, request.flow)
flow = flow and cmsgpack.unpack(flow)
if not (flow and flow.committed) then
  return cmsgpack.pack('unknown')
elseif flow.state or flow.stopped then
  return cmsgpack.pack((flow.stopped or flow.state == 'cancelled') and 'done' or { refused = flow.state })
end
begin_draining()
flow.stopped = true
call('HSET', key.flows, request.flow, cmsgpack.pack(flow))
post(nil, { kind = 'stop', flow = request.flow, from = 0 })
commit()
return cmsgpack.pack('done')
