-- A flow's state and counts, as clients see them.

local function status_of(flow)
  return {
    state = flow.state or 'running',
    total = flow.total,
    succeeded = flow.succeeded,
    dead = flow.dead,
    cancelled = flow.cancelled,
  }
end
