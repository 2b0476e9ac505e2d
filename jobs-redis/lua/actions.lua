-- What an operator can do to a job. The scripts that use this keep a receipt under the request's token.

local receipt = call('GET', key.receipt)
if receipt then
  return receipt
end
begin_draining()

local actions = {}

function actions.retry(job, state)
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

function actions.delete(job, state)
  if job.state then
    forget(index_of(job), { job.id })
    return 'done'
  elseif state ~= 'running' then
    withdraw(job)
    erase(job)
    return 'done'
  end
end

function actions.cancel(job, state)
  if state == 'running' then
    cancel_running(job)
  elseif not job.state then
    withdraw(job)
    cancel(job, 'cancelled')
  end
  return (job.cancel or job.state == 'cancelled') and 'done' or nil
end

function actions.reschedule(job, state)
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
    schedule_again(job, due)
  end
  return 'done'
end

local function perform(job, state)
  return state and (actions[request.action](job, state) or { refused = state }) or 'unknown'
end

-- Drops tombstones from the front of the ready lists, since their queue may have no worker to do it.
local function trim_ready(most)
  for priority, list in pairs(READY) do
    local dropped = 0
    while dropped < most and (meta.tombstones or 0) > 0 do
      local id = call('LINDEX', list, dropped)
      if not id or call('HEXISTS', key.tombstones, id) == 0 then
        break
      end
      use_tombstone(id)
      dropped = dropped + 1
    end
    if dropped > 0 then
      call('LPOP', list, dropped)
      count(POPPED[priority], dropped)
    end
  end
end

local function conclude(reply, jobs_done)
  trim_ready(2 * jobs_done + TOMBSTONES_TRIMMED)
  commit()
  if news then
    wake()
  end
  receipt = cmsgpack.pack(reply)
  call('SET', key.receipt, receipt, 'PX', ACTION_HORIZON)
  return receipt
end
