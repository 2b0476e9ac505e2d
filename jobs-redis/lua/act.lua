-- Changes the state of one job.
--
-- request  id, action, cursor, and for a reschedule delay | at
--          token  names this action; `key.receipt` is its own
-- reply    {cursor} to be called again, or {acted}
--
-- Sent twice, the second gets the first's answer from the receipt.

local receipt = call('GET', key.receipt)
if receipt then
  return receipt
end
begin_draining()

-- A job that is claimed between two pages could slip behind the cursor. So it is marked, a claim
-- clears the mark, and without the mark the search starts again. Searches that overlap share a mark,
-- which their cursors begin with.
local job = fetch(request.id)
local resumes = request.cursor and sub(request.cursor, 1, 16) == job.sought
local state, cursor = locate(job, resumes and sub(request.cursor, 17) or nil)
if cursor then
  job.sought = job.sought or request.token
  save(job)
  commit()
  return cmsgpack.pack({ cursor = job.sought .. cursor })
elseif job.sought then
  job.sought = nil
  save(job)
end

local actions = {}

function actions.retry()
  if state ~= 'dead' and state ~= 'cancelled' then
    return
  elseif job.verdict == 'skip' then
    return 'skipped'
  elseif is_misplaced(job) then
    return 'moved'
  end
  if job.unique then
    local holder = holder_of(job.unique)
    if holder then
      return { duplicate = holder }
    end
    take_lock(job)
  end
  revive(job)
  report(job)
  return 'done'
end

function actions.delete()
  if job.state then
    forget(index_of(job), { job.id })
    return 'done'
  elseif state ~= 'running' then
    withdraw(job)
    erase(job)
    return 'done'
  end
end

function actions.cancel()
  if state == 'running' then
    cancel_running(job)
  elseif not job.state then
    withdraw(job)
    cancel(job, 'cancelled')
  end
  return (job.cancel or job.state == 'cancelled') and 'done' or nil
end

function actions.reschedule()
  if job.state or state == 'running' then
    return
  end
  local due = request.at or after(request.delay)
  if job.verdict then
    job.start.at = due
    save(job)
  elseif state == 'scheduled' or due > now then
    withdraw(job)
    -- Only the head of an ordered key keeps its turn while it is away.
    if job.turn and not (job.key and key_named(job.key).head == job.id) then
      job.turn = nil
      save(job)
    end
    schedule(job, due)
  end
  return 'done'
end

local acted = state and (actions[request.action]() or { refused = state }) or 'unknown'
commit()
if news then
  wake()
end
receipt = cmsgpack.pack({ acted = acted })
call('SET', key.receipt, receipt, 'PX', ACTION_HORIZON)
return receipt
