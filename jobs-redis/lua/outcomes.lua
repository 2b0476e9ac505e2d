-- What each outcome of an attempt does to a job.

-- These have succeeded, and their bodies are gone.
local function leave_plainly(ids)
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

local function apply_outcomes(done, others, claimed)
  leave_plainly(done)
  local ids = {}
  for i, outcome in ipairs(others) do
    ids[i] = outcome.id
  end
  load(ids)
  for _, outcome in ipairs(others) do
    step_off(loaded(outcome.id))
    outcomes[outcome.kind](jobs[outcome.id], outcome, claimed)
  end
end

