-- Sets or clears an operator's limits for one key.
--
-- request  key
--          concurrency, rate, window  each a new value, 0 to clear it, or nothing to leave it
-- reply    whether the key belongs in this shard
--
-- Sent twice, it sets the same values twice.

if is_misplaced(request) then
  return cmsgpack.pack(false)
end
begin_draining()
local k = key_named(request.key)
local old = parse_limits(k.override or NO_LIMITS)
local concurrency, rate = request.concurrency or old.concurrency or 0, request.rate or old.rate or 0
k.override = struct.pack('>I4I4I6BB', concurrency, rate, request.window or old.window, 0, 0)
if k.override == NO_LIMITS then
  call('HDEL', key.overrides, k.name)
else
  call('HSET', key.overrides, k.name, k.override)
end
apply_limits(k)
stir(k)
commit()
if news then
  wake()
end
return cmsgpack.pack(true)
