-- Gives a job a signal, and makes it due if it is waiting for that one.
--
-- request  id, name, value
--          replace  whether a dead job takes this in place of the value that it has
-- reply    'done', 'unknown', {refused = state}, 'full', or {taken = the value that it has}
--
-- Sent twice, the second finds the same value there.

if call('HEXISTS', key.bodies, request.id) == 0 then
  return cmsgpack.pack('unknown')
end
local job = fetch(request.id)
local value = find_entry(job, request.name)
if value and value ~= request.value and request.replace and job.state == 'dead' then
  write_entry(job, request.name, request.value, value)
  call('HSET', key.endings, job.id, pack_record(job))
  return cmsgpack.pack('done')
elseif value then
  return cmsgpack.pack(value == request.value and 'done' or { taken = value })
elseif job.state then
  return cmsgpack.pack({ refused = job.state })
end

-- The first write grows, so a full server refuses the signal.
if not write_entry(job, request.name, request.value) then
  return cmsgpack.pack('full')
end
for _, name in ipairs(job.awaits or {}) do
  if name == request.name and call('ZREM', key.scheduled, job.id) == 1 then
    offer(job)
  end
end
commit()
if news then
  wake()
end
return cmsgpack.pack('done')
