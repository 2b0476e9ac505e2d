-- Which shard of its queue a job belongs in.
--
-- A job with a key or a unique lock is *bound*: its promises hold only if all its like are in one
-- shard. `meta` counts the unfinished ones, and has the queue's number of `shards` and this one's
-- `rank` among them.

-- In order of rank. They are stored with a comma after each.
local function shard_numbers()
  local numbers = {}
  for number in string.gmatch(call('HGET', key.meta, 'numbers') or '0,', '%d+') do
    numbers[#numbers + 1] = tonumber(number)
  end
  return numbers
end

local function rank_of(job)
  return tonumber(sub(redis.sha1hex(job.key or job.unique), 1, 8), 16) % meta.shards
end

local function is_misplaced(job)
  return (job.key or job.unique) and (meta.frozen == 1 or (meta.shards and rank_of(job) ~= meta.rank))
end

local function count_bound(job, by)
  if job.key or job.unique then
    count('bound', by)
  end
end

