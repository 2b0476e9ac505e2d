-- Admits one job with its rules: uniqueness, debouncing, expiry and a key.

-- The job that has a unique lock. Timers go off only when a worker comes, so they are checked here.
local function holder_of(lock)
  local id = call('HGET', key.uniques, lock)
  if id and is_due('e' .. id) then
    expire(fetch(id))
    return nil
  end
  local lingers = id and tonumber(call('ZSCORE', key.timers, 'u' .. lock))
  if lingers then
    return lingers > now and id or nil
  end
  return id and call('HEXISTS', key.bodies, id) == 1 and id or nil
end

local function take_lock(job)
  call('HSET', key.uniques, job.unique, job.id)
  call('ZREM', key.timers, 'u' .. job.unique)
end

-- `new` is {id, envelope, delay | at, expires, unique, unique_for, debounce, key, limits}. `options`
-- may have `full`, for no room for another job, `parent`, the job whose follow-up this is, and
-- `returnable`, if its sender can take it to another shard.
-- Returns nothing if the job is stored or forwarded as itself, 'full', 'moved', or {duplicate = id}.
local function admit(new, options)
  if is_misplaced(new) then
    if options.returnable then
      return 'moved'
    end
    local owner = meta.frozen ~= 1 and string.match(key.meta, '{(.*%.)%d+}') .. shard_numbers()[rank_of(new) + 1]
    return post(owner, { kind = 'admit', job = new })
  end
  local id, answer, replaced = new.id, nil, nil
  local holder = new.unique and holder_of(new.unique)
  if holder and holder ~= options.parent then
    if not new.debounce then
      return { duplicate = holder }
    end
    -- Once the holder is under way its arguments are fixed, and the latest need a run of their own.
    local old = fetch(holder)
    if not (old.failures or old.saver) and call('ZREM', key.scheduled, holder) == 1 then
      leave(old)
      id, answer, replaced = holder, { duplicate = holder }, old
    end
  end
  if options.full and not answer then
    return 'full'
  end

  local due = new.at or after(new.delay)
  call('HSET', key.bodies, id, struct.pack('>I6', due) .. new.envelope)
  note_size(#new.envelope)
  local job = remember(id)
  if replaced then
    job.audience, job.entries, job.widest = replaced.audience, replaced.entries, replaced.widest
  end
  if new.key or new.unique or new.expires then
    job.key, job.limits, job.unique = new.key, new.limits, new.unique
    job.expires = new.expires and due + new.expires
    job.unique_until = new.unique_for and now + new.unique_for
    count_bound(job, 1)
    save(job)
    arm_expiry(job)
    if job.unique then
      take_lock(job)
    end
  end
  schedule(job, due)
  return answer
end
