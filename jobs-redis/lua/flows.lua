  -- A flow's home: it holds the graph, hears how each node ends, and gives the others their verdicts.
  --
  -- `flows` has a flow under its id. Under that and a node's number it has the node, with 'j' after it
  -- the job until it is launched, and with 'r' the result if another node needs it. A node counts the
  -- nodes before it that are `open` and `failed`. Its `role` is 'node', or in a batch 'member' or
  -- 'callback'. A callback comes after ALL_MEMBERS, which stands for the members together.

  local read, changed = {}, {}

  local function field_of(flow, number)
    return flow .. struct.pack('>I4', number)
  end

  local function get(field)
    if read[field] == nil then
      local packed = call('HGET', key.flows, field)
      read[field] = packed and cmsgpack.unpack(packed)
    end
    return read[field]
  end

  -- `false` deletes.
  local function put(field, value)
    read[field], changed[field] = value, true
  end

  local function write_flows()
    local kept, gone = {}, {}
    for field in pairs(changed) do
      if read[field] then
        kept[#kept + 1] = field
        kept[#kept + 1] = cmsgpack.pack(read[field])
      else
        gone[#gone + 1] = field
      end
    end
    call_all('HDEL', key.flows, gone)
    call_all('HSET', key.flows, kept)
  end

  local function one_if(condition)
    return condition and 1 or 0
  end

  local function has_failed(state)
    return state and state ~= 'succeeded'
  end

  -- Tells the nodes after one that it has gone from one state to another. No state is unfinished.
  local function push_spread(id, number, old, new, cause)
    local open, failed = one_if(old) - one_if(new), one_if(has_failed(new)) - one_if(has_failed(old))
    if open ~= 0 or failed ~= 0 then
      push({ kind = 'spread', flow = id, node = number, open = open, failed = failed, cause = cause, from = 0 })
    end
  end

  local function change(id, number, node, state, cause)
    local flow, old = get(id), node.state
    if node.role == 'callback' then
      flow.callbacks = flow.callbacks + one_if(old) - one_if(state)
      flow.failed_callbacks = flow.failed_callbacks + one_if(has_failed(state)) - one_if(has_failed(old))
      flow.dead_callbacks = flow.dead_callbacks + one_if(state == 'dead') - one_if(old == 'dead')
    else
      for _, counted in ipairs({ 'succeeded', 'dead', 'cancelled' }) do
        flow[counted] = flow[counted] + one_if(state == counted) - one_if(old == counted)
      end
    end
    node.state = state
    put(id, flow)
    put(field_of(id, number), not (node.role == 'member' and state == 'succeeded') and node)
    if node.leads then
      push_spread(id, number, old, state, cause)
    end
  end

  -- Once a node has been let go, what comes before it no longer matters.
  local function judge(id, number, node, cause)
    local old, stopped = node.verdict, get(id).stopped
    local verdict = (not node.regardless and (stopped or node.failed > 0)) and 'skip' or node.open == 0 and 'go' or 'wait'
    if old == 'go' or old == verdict then
      return
    end
    node.verdict = verdict
    put(field_of(id, number), node)
    local weight = verdict == 'go' and node.size or 0
    spend(weight)
    send(node.to, {
      kind = 'verdict', weight = weight, id = node.id, verdict = verdict, home = here, flow = id, node = number,
      reason = stopped and 'flow' or 'dependency', cause = not stopped and cause or nil,
    })
    if verdict == 'skip' or old == 'skip' then
      change(id, number, node, verdict == 'skip' and 'cancelled' or nil, cause)
    end
  end

  local function launch(id, number, node, job)
    spend(#job.envelope)
    send(node.to, {
      kind = 'admit', job = job, verdict = node.verdict, home = here, flow = id, node = number, needed = node.needed,
    })
  end

  -- Visits a page of the nodes, and leaves the rest for later.
  local function walk(work, size, visit)
    local place = #stack + 1
    while work.from < size and allowance > 0 do
      visit(work.from, get(field_of(work.flow, work.from)))
      work.from = work.from + 1
    end
    if work.from < size then
      table.insert(stack, place, work)
    end
  end

  function handlers.launch(work, flow)
    walk(work, flow.size, function(number, node)
      local field = field_of(work.flow, number) .. 'j'
      launch(work.flow, number, node, cmsgpack.unpack(call('HGET', key.flows, field)))
      put(field, false)
    end)
  end

  function handlers.join(message, flow)
    local id, number = message.flow, flow.size
    local node = {
      to = message.to, id = message.job.id, role = 'member', open = 0, failed = 0,
      verdict = flow.stopped and 'wait' or 'go',
    }
    flow.size, flow.total = number + 1, flow.total + 1
    put(id, flow)
    put(field_of(id, number), node)
    launch(id, number, node, message.job)
    judge(id, number, node)
  end

  -- A skipped node is cancelled whatever it says.
  function handlers.report(message, flow)
    local field = field_of(message.flow, message.node)
    local node = get(field)
    spend(payload_size(message))
    if not node or node.verdict == 'skip' then
      return
    end
    if message.result then
      call('HSET', key.flows, field .. 'r', message.result)
      flow.largest = math.max(flow.largest, #message.result)
    end
    change(message.flow, message.node, node, message.state, { node.to, node.id })
  end

  function handlers.spread(work)
    local prefix, limit, place = field_of(work.flow, work.node), allowance, #stack + 1
    local edges = call('ZRANGEBYLEX', key.edges, '[' .. field_of(prefix, work.from), '(' .. prefix .. AFTER_ALL,
      'LIMIT', 0, limit)
    for _, edge in ipairs(edges) do
      local number = struct_unpack('>I4', edge, 21)
      local node = get(field_of(work.flow, number))
      node.open, node.failed = node.open + work.open, node.failed + work.failed
      put(field_of(work.flow, number), node)
      spend()
      judge(work.flow, number, node, work.cause)
      if allowance <= 0 then
        work.from = number + 1
        return table.insert(stack, place, work)
      end
    end
  end

  function handlers.stop(work, flow)
    walk(work, flow.size, function(number, node)
      spend()
      if node and node.verdict ~= 'go' then
        judge(work.flow, number, node)
      elseif node and not (node.state or node.regardless) then
        send(node.to, { kind = 'cancel', id = node.id })
      end
    end)
  end

  local function final_state(flow)
    if flow.succeeded == flow.total and flow.failed_callbacks == 0 then
      return 'succeeded'
    end
    return not flow.stopped and flow.dead + flow.dead_callbacks > 0 and 'dead' or 'cancelled'
  end

  -- Follows every message to a flow: its callbacks may be due, and it may have ended or resumed.
  function handlers.review(work, flow)
    local id, open = work.flow, flow.total - flow.succeeded - flow.dead - flow.cancelled
    local members = open == 0 and (flow.succeeded == flow.total and 'succeeded' or 'dead') or nil
    local state = open + flow.callbacks == 0 and final_state(flow) or nil
    if flow.batch and members ~= flow.members then
      push(work)
      push_spread(id, ALL_MEMBERS, flow.members, members)
      flow.members = members
    elseif state == flow.state then
      return
    elseif state then
      set_timer('f' .. id, now + (state == 'succeeded' and flow.keep or flow.keep_failed))
      announce(id, flow.audience or '')
      flow.state, flow.ended, flow.audience = state, now, nil
    else
      call('ZREM', key.timers, 'f' .. id)
      flow.state, flow.ended = nil, nil
    end
    put(id, flow)
  end

  -- A flow's timer has gone off: its retention is over, or its producer never committed it.
  function handlers.lapse(work, flow)
    if (flow.state or not flow.committed) and not call('ZSCORE', key.timers, 'f' .. work.flow) then
      put(work.flow, false)
      call('ZREM', key.edges, FLOW_LISTED .. work.flow)
      push({ kind = 'purge', edges = true, owner = work.flow })
      push({ kind = 'clear', flow = work.flow, size = flow.size, from = 0 })
    end
  end

  -- A success ends by its own `keep`, and a batch's members are like any other jobs.
  function handlers.clear(work)
    walk(work, work.size, function(number, node)
      spend()
      if node then
        local field = field_of(work.flow, number)
        put(field, false)
        put(field .. 'j', false)
        put(field .. 'r', false)
        if has_failed(node.state) and node.role ~= 'member' then
          send(node.to, { kind = 'drop', id = node.id })
        end
      end
    end)
  end

