-- Changes some of a partition's settings, and returns all of them.
--
-- request  changes  the new values, by name
--
-- Sent twice, it sets the same values twice.

if next(request.changes) then
  begin_draining()
  for field, value in pairs(request.changes) do
    set(field, value)
  end
  write_meta()
  if request.changes.paused == 0 then
    wake()
  end
end

local settings = {}
for field in pairs(DEFAULTS) do
  settings[field] = setting(field)
end
return cmsgpack.pack(settings)
