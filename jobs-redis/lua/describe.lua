-- A job as operators see it.

local function describe(job, state, body)
  local due = tonumber(call('ZSCORE', key.scheduled, job.id))
  if due and due <= now then
    state, due = 'ready', nil
  end
  return {
    state = state,
    envelope = sub(body, STAMP + 1),
    scheduled_for = first_due(body),
    again = job.again,
    due = due,
    ended = job.ended,
    failures = job.failures,
    crashes = job.crashes,
    errors = job.errors,
    shelf = job.shelf,
    key = job.key,
    reason = job.reason,
    cause = job.cause,
    node = job.node,
    result = job.result,
    progress = job.progress,
    logs = job.logs,
    blocked = state == 'waiting' and job.verdict ~= nil,
    awaits = due and job.awaits,
  }
end
