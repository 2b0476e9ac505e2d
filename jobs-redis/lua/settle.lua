-- Applies a worker's outcomes.
--
-- An entry of `held` is a claim's name followed by the ids that it still holds. That is the fence:
-- an outcome counts only if its id is still there, so a second copy or a late one does nothing.

local function succeed_plainly(ids)
  call_all('HDEL', key.bodies, ids)
  count('succeeded', #ids)
  local names, records = load(ids, true)
  if not (records or next(jobs)) then
    return
  end
  local keyed = 0
  for i = 1, #ids do
    local job = jobs[ids[i]]
    if job then
      step_off(job)
      leave(job, 'succeeded')
      drop_journal(job)
    elseif names[i] then
      keyed = keyed + 1
      stop_under_key(keys[names[i]])
      leave_key(keys[names[i]], ids[i])
    end
  end
  if records and #changed_keys > 0 then
    count('bound', -keyed)
    call_all('HDEL', key.records, ids)
  end
end

-- The handler ran and returned, so the job did start in time, and did not crash.
local function note_return(job)
  if job.crashes or job.expires then
    job.crashes, job.expires = nil, nil
    save(job)
  end
end

local function note_failure(job, message)
  note_return(job)
  note_error(job, message)
  job.failures = (job.failures or 0) + 1
  count('failed', 1)
end

local outcomes = {}

function outcomes.succeeded(job, outcome)
  job.result, job.crashes = outcome.result, nil
  count('succeeded', 1)
  if outcome.keep > 0 then
    finish(job, 'succeeded', outcome.keep)
  else
    erase(job, 'succeeded')
  end
  for _, new in ipairs(outcome.follow_ups) do
    admit(new, { parent = job.id })
  end
  for _, letter in ipairs(outcome.mail) do
    post(letter.to, { kind = 'admit', job = letter.job })
  end
end

function outcomes.retry(job, outcome)
  note_failure(job, outcome.error)
  if goes_on(job) then
    schedule_again(job, after(outcome.delay))
  end
end

function outcomes.dead(job, outcome)
  note_failure(job, outcome.error)
  finish(job, 'dead')
end

function outcomes.snooze(job, outcome)
  note_return(job)
  local due = after(outcome.delay)
  if outcome.whole_key and job.key then
    hold_key(job, due)
    due = now
  end
  if goes_on(job) then
    schedule_again(job, due)
  end
end

-- A signal may have come since the handler last looked.
function outcomes.suspend(job, outcome)
  note_return(job)
  local due = outcome.due
  for _, name in ipairs(outcome.signals) do
    job.awaits = outcome.signals
    save(job)
    if with_prefix(key.journal, entry_prefix(job, name), 1)[1] then
      due = now
    end
  end
  if goes_on(job) then
    schedule_again(job, due)
  end
end

function outcomes.interrupted(job)
  if job.expires then
    job.expires = nil
    save(job)
  end
  if goes_on(job) then
    offer(job, true)
  end
end

function outcomes.hand_back(job, _, claimed)
  refund(job, claimed)
  if goes_on(job) then
    offer(job, true)
  end
end

function outcomes.shelve(job, outcome, claimed)
  refund(job, claimed)
  if goes_on(job) then
    shelve(job, outcome.shelf)
  end
end

-- Takes `done` and the ids of `others` out of `held`, all packed. Returns those of each that were
-- there, and what is left.
local function take_out(held, done, others)
  if #others == 0 and sub(held, 1, #done) == done then
    return split_ids(done), others, sub(held, #done + 1)
  end
  local ids, holds = split_ids(held), {}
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
  local held = sub(entry, #claim + 1)
  local done, others, rest = take_out(held, settlement.done, settlement.outcomes)
  call('ZREM', key.held, entry)
  if #rest > 0 then
    call('ZADD', key.held, 0, claim .. rest)
  end
  count('running', -(#done + #others))
  succeed_plainly(done)
  local ids = {}
  for i, outcome in ipairs(others) do
    ids[i] = outcome.id
  end
  load(ids)
  for _, outcome in ipairs(others) do
    step_off(loaded(outcome.id))
    outcomes[outcome.kind](jobs[outcome.id], outcome, settlement.claimed)
  end
end
