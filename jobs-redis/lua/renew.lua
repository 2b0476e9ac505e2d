-- Takes or extends a lease, and reports what there is to do.
--
-- request  run, lease, join, answered
--          about  with a join: who the worker is, kept in `lanes` under the run itself
-- reply    {lost, lapsed, chores, shards, outlook}
--
-- Sent twice, it extends twice. A late copy of a join leaves a lease that holds nothing, and lapses.

begin_draining()
for lane, answered in ipairs(request.answered) do
  end_lease_if_behind(request.run, request.run .. string.char(lane - 1), answered)
end
if request.join and call('ZCOUNT', key.leases, now, '+inf') == 0 then
  set('watched_since', now)
  write_meta()
end
local lost = not (request.join or has_lease(request.run))
if not lost then
  call('ZADD', key.leases, now + request.lease, request.run)
end
if request.about and not lost then
  call('HSET', key.lanes, request.run, request.about)
end
return cmsgpack.pack({
  lost = lost,
  lapsed = (first_score(key.leases) or now) < now,
  chores = overdue_dead() > 0 or overdue_finished() > 0,
  shards = meta.known or 1,
  outlook = outlook(),
})
