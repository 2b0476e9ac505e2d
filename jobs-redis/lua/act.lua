-- Changes the state of one job.
--
-- request  id, action, cursor, and for a reschedule delay | at
--          token  names this action; `key.receipt` is its own
-- reply    {cursor} to be called again, or {acted}
--
-- Sent twice, the second gets the first's answer from the receipt.

-- A job that is claimed between two pages could slip behind the cursor. So it is marked, a claim
-- clears the mark, and without the mark the search starts again. Searches that overlap share a mark,
-- which their cursors begin with.
local job = fetch(request.id)
local resumes = request.cursor and sub(request.cursor, 1, 16) == job.sought
local state, cursor = locate(job, resumes and sub(request.cursor, 17) or nil)
if cursor and not state then
  job.sought = job.sought or request.token
  save(job)
  commit()
  return cmsgpack.pack({ cursor = job.sought .. cursor })
elseif job.sought then
  job.sought = nil
  save(job)
end

return conclude({ acted = perform(job, state) }, 1)
