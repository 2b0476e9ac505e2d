-- A relay's visit: forgets delivered letters, takes in others, sorts, and shows what is to go out.
--
-- request  delivered  [[first, last]]: runs of the numbers of letters from here that have been
--          after      show letters from past this number
--          source     the partition that `incoming` is from
--          incoming   [[number, message]], in order
-- reply    [{arrived, sorted, last, listed}, [letter]], where a letter is [number, to, message]
--
-- Sent twice, it forgets nothing more, and skips letters whose numbers are not past the last from
-- their source.

-- A flow's job cannot be forwarded, so it stays at its source until it is known where its key belongs.
if meta.frozen == 1 and request.source then
  return redis.error_reply('TRYAGAIN a queue is being resharded')
end

begin_draining()
local forgotten = 0
for _, run in ipairs(request.delivered) do
  forgotten = forgotten + call('ZREMRANGEBYSCORE', key.outbox, run[1], run[2])
end
if forgotten > 0 and count('mail', -forgotten) == 0 then
  set('largest_letter', 0)
end

local incoming = {}
if request.source then
  local last = tonumber(call('HGET', key.sources, request.source)) or 0
  for _, letter in ipairs(request.incoming) do
    if letter[1] > last then
      last, incoming[#incoming + 1] = letter[1], cmsgpack.unpack(letter[2])
    end
  end
  call('HSET', key.sources, request.source, string.format('%.0f', last))
end
if #incoming > 0 or (meta.inbox or 0) > 0 then
  sort_mail(incoming)
end
commit()
if news then
  wake()
end

local page = min(SORT_STEPS, math.ceil(BATCH_BYTES / math.max(meta.largest_letter or 0, 1)))
return {
  cmsgpack.pack({
    arrived = meta.arrived or 0,
    sorted = ((meta.inbox or 0) == 0 or meta.frozen == 1) and (meta.arrived or 0) + 1 or meta.sorting or 0,
    last = meta.letters or 0,
    listed = meta.listed == 1 or not request.source,
  }),
  call('ZRANGEBYSCORE', key.outbox, request.after + 1, '+inf', 'LIMIT', 0, page),
}
