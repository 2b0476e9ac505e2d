-- Changes the state of several jobs.
--
-- request  ids     packed, and all different
--          action, token  as for act.lua
-- reply    an answer for each of the first jobs, until one cannot be found without a longer search
--
-- Sent twice, the second gets the first's answer from the receipt.

local answers = {}
for i, id in ipairs(split_ids(request.ids)) do
  local job = fetch(id)
  local state, cursor = locate(job)
  if cursor and not state then
    break
  end
  answers[i] = perform(job, state)
  if searched > 8 * BATCH_BYTES then
    break
  end
end
return conclude(answers, #answers + 1)
