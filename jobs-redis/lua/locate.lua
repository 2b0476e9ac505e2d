-- Finds the state of one job. Only ready and running look alike, and telling them apart takes a
-- search of the claims in flight, one page for each call.

local CLAIMS_PER_PAGE = 200
local claims, searched = nil, 0

-- Returns the state, and for a running job its worker's run. Or it returns nothing and the cursor to call
-- again with, which is the same for all the jobs of one script. An unknown job has neither.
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
  claims = claims
    or call('ZRANGEBYLEX', key.held, cursor and '(' .. cursor .. AFTER_ALL or '-', '+', 'LIMIT', 0, CLAIMS_PER_PAGE)
  -- All ids start alike, so their random ends are far quicker to look for.
  local tail = sub(job.id, 10)
  for _, entry in ipairs(claims) do
    searched = searched + 256 + #entry
    if string.find(entry, tail, CLAIM_NAME + 1, true) and string.find(entry, job.id, CLAIM_NAME + 1, true) then
      return 'running', sub(entry, 1, 16)
    end
  end
  if #claims < CLAIMS_PER_PAGE then
    return 'ready'
  end
  return nil, sub(claims[#claims], 1, CLAIM_NAME)
end
