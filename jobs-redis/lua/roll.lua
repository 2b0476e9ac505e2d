-- Lists the flows that have their home here, the newest first. It writes nothing.
--
-- request  before  an id, if not from the newest
--          limit
-- reply    [id]

local ids = call('ZREVRANGEBYLEX', key.edges, '(' .. FLOW_LISTED .. (request.before or AFTER_ALL), '[' .. FLOW_LISTED,
  'LIMIT', 0, request.limit)
for i, entry in ipairs(ids) do
  ids[i] = sub(entry, -16)
end
return cmsgpack.pack(ids)
