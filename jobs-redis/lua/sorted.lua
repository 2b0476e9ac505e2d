  -- The loop of `sort_mail`.

  local REVIEWED = { launch = true, join = true, report = true, stop = true }

  local function handle(work)
    local flow = work.flow and get(work.flow)
    if work.ticket then
      set('sorting', work.ticket)
    end
    if flow and REVIEWED[work.kind] and not work.begun then
      push({ kind = 'review', flow = work.flow })
    end
    work.ticket, work.begun = nil, true
    if to_jobs[work.kind] then
      spend(payload_size(work))
      to_jobs[work.kind](work)
    elseif flow or work.kind == 'clear' or work.kind == 'purge' then
      handlers[work.kind](work, flow)
    else
      spend()
      -- A member that outlived its batch can still add jobs, which are then on their own.
      if work.kind == 'join' then
        send(work.to, { kind = 'admit', job = work.job })
      end
    end
  end

  is_here()
  for _, message in ipairs(incoming) do
    if to_jobs[message.kind] then
      spend(payload_size(message))
      to_jobs[message.kind](message)
    else
      post(nil, message)
    end
  end

  local taken = 0
  -- A frozen shard's inbox keeps the jobs that it cannot take yet.
  while allowance > 0 and meta.frozen ~= 1 do
    local work = table.remove(stack)
    if not work and (meta.inbox or 0) > 0 then
      local packed = call('LPOP', key.inbox)
      set('inbox', packed and meta.inbox - 1 or 0)
      work = packed and cmsgpack.unpack(packed)
    end
    if not work and taken < #own_mail then
      taken = taken + 1
      work = own_mail[taken]
    end
    if not work then
      break
    end
    handle(work)
  end

  for i = 1, #own_mail do
    own_mail[i] = own_mail[i + taken]
  end
  for i = 1, #stack do
    stack[i] = cmsgpack.pack(stack[i])
  end
  if #stack > 0 then
    call_all('LPUSH', key.inbox, stack)
    count('inbox', #stack)
  end
  write_flows()
end
