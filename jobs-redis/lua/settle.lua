-- Applies a worker's outcomes.
--
-- An entry of `held` is a claim's name followed by the ids that it still holds. That is the fence:
-- an outcome counts only if its id is still there, so a second copy or a late one does nothing.

-- Takes `done`, which is packed, and the ids of `others` out of a claim's entry. Returns those of each
-- that were there, and what is left, packed.
local function take_out(entry, done, others)
  if #others == 0 and string.find(entry, done, CLAIM_NAME + 1, true) == CLAIM_NAME + 1 then
    return split_ids(done), others, sub(entry, CLAIM_NAME + #done + 1)
  end
  local ids, holds = split_ids(entry, CLAIM_NAME + 1), {}
  for i = 1, #ids do
    holds[ids[i]] = true
  end
  local found_done, found_others, rest = {}, {}, {}
  for _, id in ipairs(split_ids(done)) do
    found_done[#found_done + 1], holds[id] = holds[id] and id or nil, nil
  end
  for _, outcome in ipairs(others) do
    found_others[#found_others + 1], holds[outcome.id] = holds[outcome.id] and outcome or nil, nil
  end
  for i = 1, #ids do
    rest[#rest + 1] = holds[ids[i]] and ids[i] or nil
  end
  return found_done, found_others, table.concat(rest)
end

local function settle(settlement)
  local claim = settlement.claim
  local entry = with_prefix(key.held, claim, 1)[1]
  if not entry then
    return
  end
  local done, others, rest = take_out(entry, settlement.done, settlement.outcomes)
  call('ZREM', key.held, entry)
  if #rest > 0 then
    call('ZADD', key.held, '0', claim .. rest)
  end
  count('running', -(#done + #others))
  call_all('HDEL', key.bodies, done)
  count('succeeded', #done)
  if rules or #others > 0 or records_of(done) then
    load_rules().apply_outcomes(done, others, settlement.claimed)
  end
end

