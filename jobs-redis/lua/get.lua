-- Reads one job.
--
-- request  id, cursor
-- reply    {cursor} to be called again, {job}, or {unknown}
--
-- It writes nothing. A job that moves during the search gets a state that it had meanwhile.

local job = fetch(request.id)
local state, more = locate(job, request.cursor)
if not state then
  return cmsgpack.pack({ cursor = more, unknown = not more })
end
local info = describe(job, state, call('HGET', key.bodies, job.id))
info.holder = more
return cmsgpack.pack({ job = info })
