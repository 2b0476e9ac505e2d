-- What a partition has done lately, for charts.
--
-- An exchange only adds to the totals in `meta`. The first in each of the shortest spans books what they
-- gained in the span before. For each tier, `history` has a ring of spans: their start, and four sums.

local SPAN = '>I6dddd'

-- The totals, and what they have gained since they were last booked.
local function unbooked()
  local totals = { meta.succeeded or 0, meta.failed or 0, meta.started or 0, meta.waited or 0 }
  local booked, gains = call('HGET', key.history, 'booked'), {}
  booked = booked and { struct_unpack('>dddd', booked) } or {}
  for i, total in ipairs(totals) do
    gains[i] = math.max(total - (booked[i] or 0), 0)
  end
  return totals, gains
end

-- The start of the span that has this moment, and its field.
local function span_of(tier, moment)
  local length, spans = TIERS[tier][1], TIERS[tier][2]
  return moment - moment % length, string.char(tier, math.floor(moment / length) % spans)
end
