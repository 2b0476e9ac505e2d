-- Reads or writes the journal of a running job, or adds to its record.
--
-- request  claim, id  the fence: nothing happens unless that claim holds the job
--          number     rises with each request of an attempt
--          page       read the entries after the name `after`, or from the first
--          name       or read this one, having given it `value` if it has none or if `replace`
--          joins      with a value: {home, flow, jobs: [{to, job}]}, to add to a batch
--          progress   or this
--          logs       or these, to go after those that it has
-- reply    {held, now, full, entries: [[name, value]]}
--
-- Sent twice, or after a later one, a write finds its number used and does nothing.

local holder = with_prefix(key.held, request.claim, 1)[1]
if not (holder and string.find(holder, request.id, CLAIM_NAME + 1, true)) then
  return cmsgpack.pack({ held = false, now = now })
end
if request.joins then
  -- The first write grows, so a full server refuses more jobs.
  call('HSET', key.meta, 'format', FORMAT)
else
  begin_draining()
end
local job, entries, full = fetch(request.id), {}, false
local is_new = job.saver ~= request.claim or job.saves < request.number
if is_new then
  job.saver, job.saves = request.claim, request.number
  save(job)
end

if request.page and job.entries then
  local from = request.after and '(' .. job.id .. name_prefix(request.after) .. '\1' or '[' .. job.id
  local limit = min(BATCH_JOBS, math.ceil(BATCH_BYTES / job.widest))
  for i, entry in ipairs(call('ZRANGEBYLEX', key.journal, from, '(' .. job.id .. AFTER_ALL, 'LIMIT', 0, limit)) do
    local name, stop = struct_unpack('>Hc0', entry, 17)
    entries[i] = { name, sub(entry, stop + 1) }
  end
elseif request.name then
  local value = find_entry(job, request.name)
  if request.value and is_new and (request.replace or not value) then
    if write_entry(job, request.name, request.value, value) then
      value = request.value
      for _, join in ipairs(request.joins and request.joins.jobs or {}) do
        post(request.joins.home, { kind = 'join', flow = request.joins.flow, to = join.to, job = join.job })
        news = true
      end
    end
  end
  full = request.value and not value or false
  -- The writer has its own value, and is spared a copy.
  entries[1] = value and value ~= request.value and { request.name, value } or nil
elseif request.progress and is_new then
  job.progress = request.progress
  announce(job.id, job.audience or '')
elseif request.logs and is_new then
  job.logs = sub((job.logs or '') .. request.logs, -LOG_BYTES)
end

commit()
if news then
  wake()
end
return cmsgpack.pack({ held = true, now = now, full = full, entries = entries })
