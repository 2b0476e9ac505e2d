-- Changes the state of several jobs.
--
-- request  ids     packed, and all different
--          states  a set: a job that is in another state by now is refused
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
  local shown = state == 'scheduled' and tonumber(call('ZSCORE', key.scheduled, id)) <= now and 'ready' or state
  answers[i] = state and not request.states[shown] and { refused = shown } or perform(job, state)
  -- A byte that is unpacked costs more than one that is searched.
  searched = searched + 8 * #(job.result or '')
  if searched > 8 * BATCH_BYTES then
    break
  end
end
return conclude(answers, #answers + 1)
