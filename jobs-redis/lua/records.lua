-- What a script has read and has yet to write: records.
--
-- A job with rules or a history has a record: in `records`, or in `endings` once it has ended. Here
-- a job is a table of its record's fields, with `id`.

local unsaved = {}

-- A record is a MessagePack map, unless it has only a key, limits and a turn. Then it is a zero byte
-- and those three, which is far quicker to read.
local function remember(id, record)
  local job
  if not record then
    job = { id = id }
  elseif byte(record) == 0 then
    local turn, limits = struct_unpack('>xI6c16', record)
    job = { id = id, key = sub(record, 24), limits = limits, turn = turn }
  else
    job = cmsgpack.unpack(record)
    job.id = id
  end
  jobs[id] = job
  return job
end

-- Returns nothing for a job that needs no record.
local function pack_record(job)
  local fields = 0
  for _ in pairs(job) do
    fields = fields + 1
  end
  if fields == 4 and job.key and job.turn then
    return struct.pack('>xI6', job.turn) .. job.limits .. job.key
  end
  local id = job.id
  job.id = nil
  local record = fields > 1 and cmsgpack.pack(job)
  job.id = id
  return record
end

-- Reads the records of those ids that have one into `jobs`, and returns the name of each one's key,
-- by index. With `lazily`, a job that has a key and nothing else is left out of `jobs`, since the
-- name is all that most of them need. Its record is then returned too, by the same index.
local function read_records(ids, lazily)
  local names, records = {}, records_of(ids)
  if not records then
    return names
  end
  for i = 1, #ids do
    local record, job = records[i], jobs[ids[i]]
    if job or not record then
      names[i] = job and job.key or false
    elseif lazily and byte(record) == 0 then
      names[i] = sub(record, 24)
    else
      names[i] = remember(ids[i], record).key or false
    end
  end
  return names, records
end

-- An unfinished job whose record, if it has one, has been read.
local function loaded(id)
  return jobs[id] or remember(id)
end

-- A job in any state.
local function fetch(id)
  return jobs[id] or remember(id, call('HGET', key.records, id) or call('HGET', key.endings, id))
end

local function save(job)
  unsaved[job.id] = job
end

local stale_records = {}

local function drop_record(job)
  unsaved[job.id] = nil
  stale_records[#stale_records + 1] = job.id
end

local function write_records()
  local records = {}
  for id, job in pairs(unsaved) do
    local record = pack_record(job)
    if record then
      records[#records + 1] = id
      records[#records + 1] = record
    else
      stale_records[#stale_records + 1] = id
    end
  end
  call_all('HDEL', key.records, stale_records)
  call_all('HSET', key.records, records)
end

-- Shelves and lines share a layout: a name, a rank, the job's turn, and its id.
local function name_prefix(name)
  return struct.pack('>H', #name) .. name
end

-- What a job's entry in `journal` starts with.
local function entry_prefix(job, name)
  return job.id .. name_prefix(name) .. '\0'
end

-- A job keeps its turn however often it has to wait.
local function take_turn(job)
  if not job.turn then
    job.turn = count('turns', 1)
    save(job)
  end
end

-- A timer is a letter for its kind, and what it is about. It goes off in a worker's exchange.
local function set_timer(timer, due)
  call('ZADD', key.timers, due, timer)
  news = news or call('ZRANK', key.timers, timer) == 0
end

local function is_due(timer)
  return (tonumber(call('ZSCORE', key.timers, timer)) or math.huge) <= now
end
