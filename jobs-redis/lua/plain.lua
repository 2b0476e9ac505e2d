-- All that it takes to move plain jobs: the ready lists, and telling them from jobs that have a record.

-- By id, the jobs whose records have been read.
local jobs = {}
local losses = { dangling = {}, dropped = 0 }
local to_front, to_back = {}, {}
-- Whether a sleeping worker should hear of what this script did.
local news = false

local has_records, last_ids, last_records

-- The records of these jobs by index, or nothing if none has one. Asking twice in a row costs nothing.
local function records_of(ids)
  if has_records == nil then
    has_records = call('EXISTS', key.records) == 1
  end
  if has_records and ids ~= last_ids then
    local records = #ids > 0 and call('HMGET', key.records, unpack(ids)) or {}
    last_ids, last_records = ids, nil
    for i = 1, #records do
      if records[i] then
        last_records = records
        break
      end
    end
  end
  return last_records
end

local function make_ready(id, in_front)
  local lists, priority = in_front and to_front or to_back, priority_of(id)
  local list = lists[priority]
  if list then
    list[#list + 1] = id
  else
    lists[priority] = { id }
  end
  news = true
end

-- Returns the most urgent priority that gained a job, or 4.
local function write_ready()
  local first = 4
  for priority, ids in pairs(to_front) do
    local reversed = {}
    for i = 1, #ids do
      reversed[i] = ids[#ids + 1 - i]
    end
    call_all('LPUSH', READY[priority], reversed)
    count(POPPED[priority], -#ids)
    first, to_front[priority] = min(first, priority), nil
  end
  for priority, ids in pairs(to_back) do
    call_all('RPUSH', READY[priority], ids)
    first, to_back[priority] = min(first, priority), nil
  end
  return first
end

