  -- Messages about one job: a follow-up, or a flow's word to one of its nodes. They lead to no more
  -- work here, so they never wait in the inbox.
  --
  -- A node's record has its flow's `home`, `flow` and its number `node`. Until the flow lets it go, it
  -- has a `verdict` of 'wait' or 'skip', and `start` has the delay and expiry that count from then.

  local to_jobs = {}

  local function obey(job, message)
    local was_held, verdict = job.verdict, message.verdict
    job.verdict = verdict ~= 'go' and verdict or nil
    if job.state and verdict ~= 'skip' and job.reason == 'dependency' and not is_misplaced(job) then
      revive(job)
    elseif job.state then
      call('HSET', key.endings, job.id, pack_record(job))
      report(job, job.state)
    elseif was_held and verdict == 'skip' then
      count('blocked', -1)
      job.cause = message.cause
      cancel(job, message.reason)
    elseif was_held and verdict == 'go' then
      count('blocked', -1)
      set_going(job)
    end
  end

  function to_jobs.admit(message)
    local new = message.job
    if call('HEXISTS', key.bodies, new.id) == 1 then
      -- Its sender has lost writes, and sent it again under a new number.
      return
    elseif not message.flow then
      return admit(new, {})
    end
    local job = remember(new.id)
    job.home, job.flow, job.node, job.needed = message.home, message.flow, message.node, message.needed
    job.key, job.limits = new.key, new.limits
    job.start = { delay = new.delay, at = new.at, expires = new.expires }
    note_size(#new.envelope)
    count_bound(job, 1)
    local misplaced = is_misplaced(job)
    if message.verdict == 'go' and not misplaced then
      return set_going(job, new.envelope)
    end
    call('HSET', key.bodies, job.id, struct.pack('>I6', now) .. new.envelope)
    -- Its id names this shard, so it cannot be forwarded.
    if misplaced then
      note_error(job, RESHARDED)
      return finish(job, 'dead')
    end
    job.verdict = 'wait'
    save(job)
    count('blocked', 1)
  end

  local function find(id)
    return call('HEXISTS', key.bodies, id) == 1 and fetch(id)
  end

  -- The flow takes a node that it no longer skips for unfinished, and is told if that is not so.
  function to_jobs.verdict(message)
    local job = find(message.id)
    if job then
      obey(job, message)
    else
      report(message, 'cancelled')
    end
  end

  function to_jobs.cancel(message)
    local job = find(message.id)
    if job and job.taken then
      cancel_running(job)
    elseif job and not job.state then
      withdraw(job)
      cancel(job, 'flow')
    end
  end

  function to_jobs.drop(message)
    local job = find(message.id)
    if job and job.state then
      forget(index_of(job), { job.id })
    elseif job and job.verdict then
      withdraw(job)
      erase(job)
    end
  end

  local function send(to, message)
    if is_here(to) then
      to_jobs[message.kind](message)
    else
      post(to, message)
    end
  end

