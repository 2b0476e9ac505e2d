-- A job's journal: its saved steps, and the signals that it has been sent.
--
-- An entry of `journal` is the job's id, a name, a zero byte and a value. The job's record has how
-- many `entries` there are, and the size of the `widest`.

local function find_entry(job, name)
  local prefix = entry_prefix(job, name)
  local entry = job.entries and with_prefix(key.journal, prefix, 1)[1]
  return entry and sub(entry, #prefix + 1)
end

-- Returns whether there was room for it. `old` is the value that it has now, if any.
local function write_entry(job, name, value, old)
  if not old and (job.entries or 0) >= JOURNAL_ENTRIES then
    return false
  elseif old then
    call('ZREM', key.journal, entry_prefix(job, name) .. old)
  else
    job.entries = (job.entries or 0) + 1
  end
  call('ZADD', key.journal, 0, entry_prefix(job, name) .. value)
  job.widest = math.max(job.widest or 1, #value)
  save(job)
  return true
end

