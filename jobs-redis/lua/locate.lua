-- Finds the state of one job. Only ready and running look alike, and telling them apart takes a
-- search of the claims in flight, one page for each call.

local CLAIMS_PER_PAGE = 200

-- Returns the state, or nothing and the cursor to call again with. An unknown job has neither.
local function locate(job, cursor)
  if call('HEXISTS', key.bodies, job.id) == 0 then
    return
  elseif job.state then
    return job.state
  elseif job.verdict or job.shelf or is_parked(job) then
    return 'waiting'
  elseif call('ZSCORE', key.scheduled, job.id) then
    return 'scheduled'
  end
  local page = call('ZRANGEBYLEX', key.held, cursor and '(' .. cursor .. AFTER_ALL or '-', '+',
    'LIMIT', 0, CLAIMS_PER_PAGE)
  for _, entry in ipairs(page) do
    if string.find(entry, job.id, CLAIM_NAME + 1, true) then
      return 'running'
    end
  end
  if #page < CLAIMS_PER_PAGE then
    return 'ready'
  end
  return nil, sub(page[#page], 1, CLAIM_NAME)
end
