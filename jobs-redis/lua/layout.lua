-- Reads a shard's copy of its queue's layout, or takes one of the two steps that change it.
--
-- request  change   numbers the change. Without `numbers`: freeze for it, if no keyed or unique
--                   work is here and no later change has begun
--          numbers  with `shards` and `rank`: take this layout and thaw, if frozen for that change
-- reply    {numbers, shards, change, frozen, busy}
--
-- A frozen shard takes no keyed or unique job, so once all are, keys can change shards. Sent twice, a
-- step finds that it has been taken.

local function has(...)
  return call('EXISTS', ...) > 0
end

local busy = (meta.bound or 0) > 0 and has(key.records) and 'jobs'
  or has(key.overrides) and 'overrides'
  or has(key.keys, key.uniques) and 'traces'
  or nil

if request.numbers and meta.frozen == 1 and meta.change == request.change then
  begin_draining()
  call('HSET', key.meta, 'numbers', request.numbers)
  set('shards', request.shards)
  set('rank', request.rank)
  set('known', select(2, string.gsub(request.numbers, ',', '')))
  set('frozen', 0)
  write_meta()
  wake()
elseif not request.numbers and request.change > (meta.change or 0) then
  begin_draining()
  set('change', request.change)
  set('frozen', (meta.frozen == 1 or not busy) and 1 or 0)
  write_meta()
end

return cmsgpack.pack({
  numbers = shard_numbers(),
  shards = meta.shards or 1,
  change = meta.change or 0,
  frozen = meta.frozen == 1,
  busy = busy,
})
