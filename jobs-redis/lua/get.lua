-- Reads one job.
--
-- request  id, cursor
-- reply    {cursor} to be called again, {job}, or {unknown}
--
-- It writes nothing. A job that moves during the search gets a state that it had meanwhile.

local job = fetch(request.id)
local state, cursor = locate(job, request.cursor)
if not state then
  return cmsgpack.pack({ cursor = cursor, unknown = not cursor })
end
local due = tonumber(call('ZSCORE', key.scheduled, job.id))
if due and due <= now then
  state, due = 'ready', nil
end
local body = call('HGET', key.bodies, job.id)
return cmsgpack.pack({
  job = {
    state = state,
    envelope = sub(body, STAMP + 1),
    scheduled_for = #body >= STAMP and struct_unpack('>I6', body) or 0,
    due = due,
    ended = job.ended,
    failures = job.failures,
    crashes = job.crashes,
    errors = job.errors,
    shelf = job.shelf,
    key = job.key,
    reason = job.reason,
    cause = job.cause,
    result = job.result,
    progress = job.progress,
    blocked = state == 'waiting' and job.verdict ~= nil,
    awaits = due and job.awaits,
  },
})
