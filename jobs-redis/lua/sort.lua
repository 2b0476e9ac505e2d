-- Handles this partition's messages, for as long as the script's allowance lasts.
--
-- This file opens `sort_mail`, nodes.lua and flows.lua add its handlers, and sorted.lua closes it.
-- Being inside one function, they cost nothing to a script that has no mail.
--
-- A handler that has more to do pushes it on a stack, which comes before the next message. So each
-- message takes its whole effect before the next has any, however many scripts that needs.

local function sort_mail(incoming)
  local handlers, stack, allowance = {}, {}, SORT_STEPS

  local function push(work)
    stack[#stack + 1] = work
  end

  local function spend(bytes)
    allowance = allowance - 1 - math.floor((bytes or 0) / STEP_BYTES)
  end

  -- Removes what is left of a job's journal, or of a flow's edges.
  function handlers.purge(work)
    local from = work.edges and key.edges or key.journal
    local left = call('ZLEXCOUNT', from, '[' .. work.owner, '(' .. work.owner .. AFTER_ALL)
    local first = call('ZLEXCOUNT', from, '-', '(' .. work.owner)
    local removed = min(left, 4 * allowance)
    if removed > 0 then
      call('ZREMRANGEBYRANK', from, first, first + removed - 1)
    end
    spend(removed * STEP_BYTES / 4)
    if removed < left then
      push(work)
    end
  end

