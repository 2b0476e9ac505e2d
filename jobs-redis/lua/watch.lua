-- Says how jobs and flows stand, and has the changes of those that are unfinished announced.
--
-- request  channel  the client's, as one byte
--          ids      packed
-- reply    [{state, progress, head, result, error, reason, cause}], for as many of the first as fit
--
-- Sent twice, the second finds the channel in each audience.

begin_draining()

local function joins_audience(subject)
  if subject.state or string.find(subject.audience or '', request.channel, 1, true) then
    return false
  end
  subject.audience = (subject.audience or '') .. request.channel
  return true
end

local sightings, bytes = {}, 0
for i, id in ipairs(split_ids(request.ids)) do
  if call('HEXISTS', key.bodies, id) == 1 then
    local job = fetch(id)
    if joins_audience(job) then
      save(job)
    end
    local body = job.state == 'succeeded' and call('HGET', key.bodies, id) or ''
    sightings[i] = {
      state = job.state or 'running',
      progress = job.progress,
      head = sub(body, STAMP + 1, STAMP + ENVELOPE_HEAD),
      result = job.result,
      error = job.state == 'dead' and job.errors[#job.errors].message or nil,
      reason = job.reason,
      cause = job.cause,
    }
    bytes = bytes + #(job.result or '') + math.max(#body - STAMP, 0)
  else
    local flow = call('HGET', key.flows, id)
    flow = flow and cmsgpack.unpack(flow) or { state = 'unknown' }
    if joins_audience(flow) then
      call('HSET', key.flows, id, cmsgpack.pack(flow))
    end
    sightings[i] = { state = flow.state or 'running' }
  end
  if bytes >= BATCH_BYTES then
    break
  end
end
commit()
return cmsgpack.pack(sightings)
