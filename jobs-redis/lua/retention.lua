-- How many ended jobs are past the partition's retention, by count or by age.

local function overdue(index, most, until_score)
  return math.max(call('ZCARD', index) - most, call('ZCOUNT', index, '-inf', until_score))
end

local function overdue_dead()
  return overdue(key.dead, setting('dead_count'), now - setting('dead_age'))
end

local function overdue_finished()
  return overdue(key.finished, setting('finished_count'), now)
end
