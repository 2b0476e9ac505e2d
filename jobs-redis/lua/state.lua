-- Moves jobs between states. No other file does.
--
-- A job is its id, its body, and a place:
--   scheduled  in `scheduled`
--   ready      in one of the four ready lists
--   waiting    in `shelved`
--   running    in a claim in `held`
--   ended      in `dead` or `finished`
-- A job with a history also has a record: in `records`, or in `endings` once it has ended. Here a
-- job is a table of its record's fields, with `id`. Writes are gathered, and `commit` makes them.

local READY = { [0] = key.critical, key.high, key.normal, key.low }

local jobs, unsaved = {}, {}
local to_front, to_back = {}, {}
local losses = { dangling = {}, dropped = 0 }
local newly_ended = 0
-- Whether a sleeping worker should hear of what this script did.
local news = false

local function priority_of(id)
  return string.byte(id, 16) % 4
end

local function remember(id, record)
  local job = record and cmsgpack.unpack(record) or {}
  job.id, jobs[id] = id, job
  return job
end

-- Loads the records of those ids that have one, into `jobs`. Plain jobs cost nothing here.
local function load(ids)
  if #ids > 0 and call('EXISTS', key.records) == 1 then
    local records = call('HMGET', key.records, unpack(ids))
    for i = 1, #ids do
      if records[i] and not jobs[ids[i]] then
        remember(ids[i], records[i])
      end
    end
  end
end

-- An unfinished job that `load` has been given.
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

local function pack_record(job)
  local id = job.id
  job.id = nil
  local record = next(job) and cmsgpack.pack(job)
  job.id = id
  return record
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

local function write_ready()
  for priority, ids in pairs(to_front) do
    local reversed = {}
    for i = 1, #ids do
      reversed[i] = ids[#ids + 1 - i]
    end
    call_all('LPUSH', READY[priority], reversed)
  end
  for priority, ids in pairs(to_back) do
    call_all('RPUSH', READY[priority], ids)
  end
  to_front, to_back = {}, {}
end

-- A job that is due joins the queue.
local function offer(job, in_front)
  make_ready(job.id, in_front)
end

-- `now` is rounded down, so a delay counts from the next millisecond.
local function after(delay)
  return delay > 0 and now + 1 + delay or now
end

local function schedule(job, due)
  if due <= now then
    return offer(job)
  end
  call('ZADD', key.scheduled, due, job.id)
  news = news or call('ZRANK', key.scheduled, job.id) == 0
end

local function name_prefix(name)
  return struct.pack('>H', #name) .. name
end

-- A job keeps its turn however often it is shelved.
local function shelf_entry(job)
  return name_prefix(job.shelf) .. struct.pack('>BI6', priority_of(job.id), job.turn) .. job.id
end

local function shelve(job, shelf)
  job.shelf, job.turn = shelf, job.turn or count('turns', 1)
  save(job)
  call('ZADD', key.shelved, 0, shelf_entry(job))
  call('HINCRBY', key.shelves, shelf, 1)
  news = true
end

local function unshelve(job)
  call('ZREM', key.shelved, shelf_entry(job))
  if call('HINCRBY', key.shelves, job.shelf, -1) <= 0 then
    call('HDEL', key.shelves, job.shelf)
  end
  job.shelf = nil
  save(job)
end

-- A ready job is never searched for in its list: the claim that meets its entry drops it.
local function bury_entry(id)
  call('HINCRBY', key.tombstones, id, 1)
  count('tombstones', 1)
end

local function note_error(job, message)
  local errors = job.errors or {}
  errors[#errors + 1] = { attempt = (job.failures or 0) + 1, at = now, message = message }
  if #errors > ERRORS_KEPT then
    table.remove(errors, 1)
  end
  job.errors = errors
  save(job)
end

-- Every way out of the live states passes through here, once the job is out of its place.
local function leave(job)
  unsaved[job.id] = nil
  call('HDEL', key.records, job.id)
end

local function finish(job, state, keep)
  leave(job)
  job.state, job.ended, job.turn, job.watch = state, now, nil, nil
  call('HSET', key.endings, job.id, pack_record(job))
  if state == 'dead' then
    call('ZADD', key.dead, now, job.id)
  else
    call('ZADD', key.finished, now + keep, job.id)
  end
  newly_ended = newly_ended + 1
end

-- Ends a job that is out of its place, and keeps nothing.
local function erase(job)
  leave(job)
  call('HDEL', key.bodies, job.id)
end

-- Removes ended jobs that are listed in `index`.
local function forget(index, ids)
  call_all('ZREM', index, ids)
  call_all('HDEL', key.endings, ids)
  call_all('HDEL', key.bodies, ids)
end

local function index_of(job)
  return job.state == 'dead' and key.dead or key.finished
end

local function revive(job)
  call('ZREM', index_of(job), job.id)
  call('HDEL', key.endings, job.id)
  job.state, job.ended, job.failures, job.crashes = nil, nil, nil, nil
  save(job)
  offer(job)
end

-- How many entries of `index` are past a retention of `most` entries, none scored `until_score`.
local function overdue(index, most, until_score)
  return math.max(call('ZCARD', index) - most, call('ZCOUNT', index, '-inf', until_score))
end

local function overdue_dead()
  return overdue(key.dead, setting('dead_count'), now - setting('dead_age'))
end

local function overdue_finished()
  return overdue(key.finished, setting('finished_count'), now)
end

-- Drops up to `limit` dead and as many finished jobs that are past retention.
local function prune(limit)
  local dead, finished = math.min(limit, overdue_dead()), math.min(limit, overdue_finished())
  if dead > 0 then
    forget(key.dead, call('ZRANGE', key.dead, 0, dead - 1))
    losses.dropped = losses.dropped + dead
    count('dropped', dead)
  end
  if finished > 0 then
    forget(key.finished, call('ZRANGE', key.finished, 0, finished - 1))
  end
  return dead == limit or finished == limit
end

-- Makes the gathered writes. What ended is paid for at once, so retention holds at any rate.
local function commit()
  if newly_ended > 0 then
    prune(newly_ended)
  end
  write_ready()
  local records, emptied = {}, {}
  for id, job in pairs(unsaved) do
    local record = pack_record(job)
    if record then
      records[#records + 1] = id
      records[#records + 1] = record
    else
      emptied[#emptied + 1] = id
    end
  end
  call_all('HSET', key.records, records)
  call_all('HDEL', key.records, emptied)
  write_meta()
end
