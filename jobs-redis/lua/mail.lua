-- What a script has to tell: messages for partitions, this one included, and news for waiting clients.
--
-- A message is a table with a `kind`. One for another partition goes in `outbox`, from where a relay
-- carries it. One for this partition is handled by sort.lua, now if there is time and otherwise from
-- `inbox`. Between any two partitions, messages arrive once and in order.

local own_mail, letters, audiences = {}, {}, {}
local here

local function is_here(partition)
  here = here or string.match(key.meta, '{(.*)}')
  return partition == here
end

-- A verdict that lets a job go has its body rewritten, and carries that `weight`.
local function payload_size(message)
  return message.weight or #(message.job and message.job.envelope or message.result or '')
end

-- Without `to`, it is for this partition. Numbers rise with the clock, so they stay ahead of what
-- receivers have seen even if this partition loses its data.
local function post(to, message)
  if not to or is_here(to) then
    own_mail[#own_mail + 1] = message
    return
  end
  set('letters', math.max((meta.letters or 0) + 1, now * 1000))
  set('largest_letter', math.max(meta.largest_letter or 0, payload_size(message)))
  count('mail', 1)
  letters[#letters + 1] = string.format('%.0f', meta.letters)
  letters[#letters + 1] = cmsgpack.pack({ meta.letters, to, cmsgpack.pack(message) })
end

-- A job's or a flow's `audience` has a byte for each channel on which a client waits for it.
local function announce(id, audience)
  for i = 1, #audience do
    local ids = audiences[byte(audience, i)] or {}
    audiences[byte(audience, i)], ids[#ids + 1] = ids, id
  end
end

local function write_mail()
  for i, message in ipairs(own_mail) do
    message.ticket = count('arrived', 1)
    own_mail[i] = cmsgpack.pack(message)
  end
  if #own_mail > 0 then
    call_all('RPUSH', key.inbox, own_mail)
    count('inbox', #own_mail)
  end
  call_all('ZADD', key.outbox, letters)
  for channel, ids in pairs(audiences) do
    publish('news:' .. channel, table.concat(ids))
  end
end
