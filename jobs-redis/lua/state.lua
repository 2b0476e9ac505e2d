-- Moves jobs between states. Other files do so only for plain jobs, which have no record.
--
-- A job is its id, its body, and a place:
--   scheduled  in `scheduled`
--   ready      in one of the four ready lists
--   waiting    in `lines` for its key, in `shelved` for a worker that can run it, or with a `verdict`
--              for its flow
--   running    in a claim in `held`
--   ended      in `dead` or `finished`
-- Rules attach at three points: admit (`offer`, and admit.lua), `gate` and `leave`. Many writes are
-- gathered, and `commit` makes them.

local newly_ended = 0

-- Reads what is known of these jobs and their keys. Plain jobs cost nothing here.
local function load(ids, lazily)
  local names, records = read_records(ids, lazily)
  read_keys(names)
  return names, records
end

-- A job that is due joins the queue.
local function offer(job, in_front)
  if job.key then
    offer_to_key(job, in_front)
  else
    make_ready(job.id, in_front)
  end
end

local function schedule(job, due)
  if due <= now then
    return offer(job)
  end
  call('ZADD', key.scheduled, due, job.id)
  news = news or call('ZRANK', key.scheduled, job.id) == 0
end

-- The body says when a job was first due, and `again` when it last was.
local function schedule_again(job, due)
  job.again = due
  save(job)
  schedule(job, due)
end

local function use_tombstone(id)
  count('tombstones', -1)
  if call('HINCRBY', key.tombstones, id, -1) == 0 then
    call('HDEL', key.tombstones, id)
  end
end

local function shelf_entry(job)
  return name_prefix(job.shelf) .. struct.pack('>BI6', priority_of(job.id), job.turn) .. job.id
end

local function shelve(job, shelf)
  take_turn(job)
  job.shelf = shelf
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

-- Takes an unfinished job that is not running out of its place. A ready job is never searched for
-- in its list: it leaves a tombstone, and the claim that meets its entry drops it.
local function withdraw(job)
  if job.verdict then
    count('blocked', -1)
  elseif job.shelf then
    unshelve(job)
  elseif is_parked(job) then
    unpark(job)
  elseif call('ZREM', key.scheduled, job.id) == 0 then
    call('HINCRBY', key.tombstones, job.id, 1)
    count('tombstones', 1)
    if job.key then
      dequeue_from_key(job)
    end
  end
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

-- A dead job can keep its ordered key, and its turn, until it is retried or removed.
local function blocks_its_key(job, state)
  return state == 'dead' and job.key and parse_limits(job.limits).blocks
end

-- Tells a node's flow how it has ended, or without a state that it is unfinished again. A flow knows
-- of the nodes that it skips.
local function report(job, state)
  if job.flow and job.verdict ~= 'skip' then
    local result = job.needed and job.result or nil
    post(job.home, { kind = 'report', flow = job.flow, node = job.node, state = state, result = result })
  end
end

-- Every way out of the live states passes through here, once the job is out of its place. `state` is
-- how it ends, or nothing if it is removed.
local function leave(job, state)
  count_bound(job, -1)
  drop_record(job)
  if job.expires then
    call('ZREM', key.timers, 'e' .. job.id)
  end
  if job.cancel then
    call('SREM', key.cancels, job.id)
    count('cancels', -1)
  end
  if job.unique and call('HGET', key.uniques, job.unique) == job.id then
    if state == 'succeeded' and (job.unique_until or 0) > now then
      set_timer('u' .. job.unique, job.unique_until)
    else
      call('HDEL', key.uniques, job.unique)
    end
  end
  if job.key and not blocks_its_key(job, state) then
    leave_key(key_named(job.key), job.id)
  end
  report(job, state or 'cancelled')
  if job.audience then
    announce(job.id, job.audience)
  end
end

local function drop_journal(job)
  if (job.entries or 0) > SHORT_JOURNAL then
    post(nil, { kind = 'purge', owner = job.id })
  elseif job.entries then
    call('ZREMRANGEBYLEX', key.journal, '[' .. job.id, '(' .. job.id .. AFTER_ALL)
  end
end

-- Ends a job that is out of its place, and keeps nothing.
local function erase(job, state)
  leave(job, state)
  drop_journal(job)
  call('HDEL', key.bodies, job.id)
end

local function finish(job, state, keep)
  leave(job, state)
  job.state, job.ended, job.turn = state, now, blocks_its_key(job, state) and job.turn or nil
  job.expires, job.cancel, job.sought, job.unique_until = nil, nil, nil, nil
  job.audience, job.awaits, job.saver, job.saves = nil, nil, nil, nil
  call('HSET', key.endings, job.id, pack_record(job))
  if state == 'dead' then
    call('ZADD', key.dead, now, job.id)
  else
    call('ZADD', key.finished, now + keep, job.id)
  end
  newly_ended = newly_ended + 1
end

local function cancel(job, reason)
  job.reason = reason
  -- A node that its flow may bring back stays until the flow drops it.
  finish(job, 'cancelled', reason == 'dependency' and MAX_DELAY or setting('cancelled_age'))
end

-- A running job keeps its claim and its permits until its worker lets go of it.
local function cancel_running(job)
  if not job.cancel then
    job.cancel, news = true, true
    save(job)
    call('SADD', key.cancels, job.id)
    count('cancels', 1)
  end
end

-- A job that can expire has a timer whenever it is not running.
local function arm_expiry(job)
  if job.expires then
    set_timer('e' .. job.id, job.expires)
  end
end

-- A flow lets a node go. Its delay and its expiry count from now.
local function set_going(job, envelope)
  local start = job.start
  local due = start.at or after(start.delay)
  envelope = envelope or sub(call('HGET', key.bodies, job.id), STAMP + 1)
  call('HSET', key.bodies, job.id, struct.pack('>I6', due) .. envelope)
  job.start, job.expires = nil, start.expires and math.max(due, now) + start.expires
  save(job)
  arm_expiry(job)
  schedule(job, due)
end

local function expire(job)
  withdraw(job)
  cancel(job, 'expired')
end

-- The last check before a job with a record runs. One that fails it has been put elsewhere.
local function gate(job, was_ready)
  if job.sought or job.awaits then
    job.sought, job.awaits = nil, nil
    save(job)
  end
  if job.expires and job.expires <= now then
    if job.key and was_ready then
      dequeue_from_key(job)
    end
    cancel(job, 'expired')
    return false
  elseif job.key and not start_under_key(limited_key(job), job.id, was_ready) then
    park(keys[job.key], job)
    return false
  elseif job.expires then
    call('ZREM', key.timers, 'e' .. job.id)
  end
  -- A flow that is cancelled has no time to search the claims for each of its nodes.
  if job.flow then
    job.taken = true
    save(job)
  end
  return true
end

-- A job has left its claim.
local function step_off(job)
  if job.taken then
    job.taken = nil
    save(job)
  end
  if job.key then
    stop_under_key(key_named(job.key))
  end
end

-- Whether a job that has stepped off unfinished may go on. If it was cancelled meanwhile, it ends.
local function goes_on(job)
  if job.cancel then
    cancel(job, 'cancelled')
    return false
  end
  arm_expiry(job)
  return true
end

-- Removes ended jobs that are listed in `index`.
local function forget(index, ids)
  if index == key.dead and call('EXISTS', key.keys) == 1 then
    for _, id in ipairs(ids) do
      if fetch(id).key then
        leave_key(key_named(jobs[id].key), id)
      end
    end
  end
  if call('EXISTS', key.journal) == 1 then
    for _, id in ipairs(ids) do
      -- Its record would say how many there are, but has its result too.
      local entries = call('ZLEXCOUNT', key.journal, '[' .. id, '(' .. id .. AFTER_ALL)
      drop_journal({ id = id, entries = entries > 0 and entries or nil })
    end
  end
  call_all('ZREM', index, ids)
  call_all('HDEL', key.endings, ids)
  call_all('HDEL', key.bodies, ids)
end

local function index_of(job)
  return job.state == 'dead' and key.dead or key.finished
end

local function revive(job)
  count_bound(job, 1)
  call('ZREM', index_of(job), job.id)
  call('HDEL', key.endings, job.id)
  job.state, job.ended, job.reason, job.cause, job.failures, job.crashes = nil, nil, nil, nil, nil, nil
  save(job)
  if job.verdict then
    count('blocked', 1)
  elseif job.start then
    set_going(job)
  else
    schedule_again(job, now)
  end
end

-- Drops up to `limit` dead and as many finished jobs that are past retention.
local function prune(limit)
  local dead, finished = min(limit, overdue_dead()), min(limit, overdue_finished())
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
  if next(changed_keys) then
    write_keys()
  end
  write_ready()
  write_records()
  write_mail()
  write_meta()
end
