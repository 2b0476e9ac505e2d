-- Changes the state of one job.
--
-- request  id, action, cursor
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
-- clears the mark, and without the mark the search starts again.
local job = fetch(request.id)
local state, cursor = locate(job, job.watch == request.token and request.cursor or nil)
if not job.state and job.watch ~= (cursor and request.token) then
  job.watch = cursor and request.token
  save(job)
end
if cursor then
  commit()
  return cmsgpack.pack({ cursor = cursor })
end

-- Takes an unfinished job that is not running out of its place.
local function withdraw()
  if state == 'scheduled' then
    call('ZREM', key.scheduled, job.id)
  elseif state == 'waiting' then
    unshelve(job)
  else
    bury_entry(job.id)
  end
end

local actions = {}

function actions.retry()
  if state == 'dead' or state == 'cancelled' then
    revive(job)
    return 'done'
  end
end

function actions.delete()
  if job.state then
    forget(index_of(job), { job.id })
    return 'done'
  elseif state ~= 'running' then
    withdraw()
    erase(job)
    return 'done'
  end
end

local acted = state and (actions[request.action]() or { refused = state }) or 'unknown'
commit()
if news then
  wake()
end
receipt = cmsgpack.pack({ acted = acted })
call('SET', key.receipt, receipt, 'PX', ACTION_HORIZON)
return receipt
