-- Reads the start of a job's journal, with long values cut short. It writes nothing.
--
-- request  id
-- reply    [how many entries there are, [[name, value]]]

local job, entries = fetch(request.id), {}
local limit = min(LISTED_JOBS, math.ceil(BATCH_BYTES / math.max(job.widest or 1, 1)))
for i, entry in ipairs(with_prefix(key.journal, job.id, job.entries and limit or 0)) do
  local name, stop = struct_unpack('>Hc0', entry, 17)
  entries[i] = { name, sub(entry, stop + 1, stop + LISTED_BYTES) }
end
return cmsgpack.pack({ job.entries or 0, entries })
