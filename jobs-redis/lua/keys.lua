-- Reads keys: their limits and their counts. It writes nothing.
--
-- request  name        the one to read
--          source, at  or a mark, for a page of those that are in use, then of those that are only overridden
-- reply    {items, next: a mark}

local names, next_mark = { request.name }, nil
if not request.name then
  local from = request.source == 0 and key.keys or key.overrides
  local page = call('HSCAN', from, string.format('%.0f', request.at), 'COUNT', LISTED_JOBS)
  for i = 1, #page[2], 2 do
    names[#names + 1] = (from == key.keys or call('HEXISTS', key.keys, page[2][i]) == 0) and page[2][i] or nil
  end
  if page[1] ~= '0' or request.source == 0 then
    next_mark = { source = page[1] == '0' and 1 or request.source, at = tonumber(page[1]), after = '' }
  end
end

read_keys(names)
for i, name in ipairs(names) do
  local k = keys[name]
  local rule, is_spent = k.rule, tokens(k) <= k.queued
  names[i] = {
    name = name,
    concurrency = rule.concurrency,
    rate = rule.rate and { count = rule.rate, window = rule.window },
    ordered = rule.ordered,
    fair = rule.fair,
    overridden = k.override and true or false,
    waiting = k.waiting,
    ready = k.queued,
    running = k.running,
    started = k.used,
    next_start = is_spent and k.log ~= '' and struct_unpack('>I6', k.log) + rule.window + 1 or nil,
    hold = k.hold > now and k.hold or nil,
    head = k.head ~= '' and k.head or nil,
  }
end
return cmsgpack.pack({ items = names, next = next_mark })
