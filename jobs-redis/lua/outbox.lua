-- Forgets the mail that has been delivered, and returns the next.
--
-- request  delivered  the number of the last letter that has been
-- reply    [[number, letter]]
--
-- Sent twice, it forgets nothing more.

begin_draining()
local forgotten = call('ZREMRANGEBYSCORE', key.outbox, '-inf', request.delivered)
if forgotten > 0 then
  count('mail', -forgotten)
  write_meta()
end

local letters, bytes = {}, 0
while #letters < BATCH_JOBS and bytes < BATCH_BYTES do
  local found = call('ZRANGE', key.outbox, #letters, #letters, 'WITHSCORES')
  if #found == 0 then
    break
  end
  letters[#letters + 1], bytes = { tonumber(found[2]), found[1] }, bytes + #found[1]
end
return cmsgpack.pack(letters)
