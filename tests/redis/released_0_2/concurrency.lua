-- Takes one process's word for what it runs and wants, and answers with how many more it may start.
--
-- The hash holds when it was `born` and last `updated`, when it is `settled`, and the `processes` as JSON,
-- in order of their turn. A process counts for what it is `running`, plus what it was last `granted`.

local ask = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local KEEP = 3600  -- Seconds for which the key outlives its use, so that losing it can be told from expiry.
local HEARD_WITHIN = 2  -- Seconds in which every live process that runs or waits calls at least once.

local function text(number) return string.format('%.17g', number) end

local stored = redis.call('HMGET', KEYS[1], 'born', 'updated', 'settled', 'processes')
local born, updated, settled = tonumber(stored[1]) or now, tonumber(stored[2]) or 0, tonumber(stored[3]) or 0

-- The asker remembers a call that we do not, so calls may be running that we know nothing of.
if updated < ask.known_at and now < ask.known_at + KEEP then
  settled = now + HEARD_WITHIN
elseif ask.known_at > 0 and born > ask.known_at and born < ask.known_at + KEEP then
  settled = math.max(settled, born + HEARD_WITHIN)
end

-- The asker could not reach us, and nor could anybody else. That is no sign that they have died.
local was_away = ask.was_cut_off and now - updated > HEARD_WITHIN
local processes, asker = {}, nil
for _, process in ipairs(cjson.decode(stored[4] or '[]')) do
  if was_away then process.expires = math.max(process.expires, now + HEARD_WITHIN) end
  if process.id == ask.id then
    if process.call > ask.call then return {text(now), 0} end  -- It timed out, and has been overtaken.
    if process.wanted > 0 and ask.wanted > 0 and not ask.has_started then  -- It keeps its turn.
      asker = process
      table.insert(processes, process)
    end
  elseif process.expires > now then
    if now - process.heard > HEARD_WITHIN then process.wanted = 0 end
    table.insert(processes, process)
  end
end
if not asker then
  asker = {id = ask.id}
  if ask.running + ask.wanted > 0 then table.insert(processes, asker) end
end
for _, field in ipairs({'call', 'count', 'running', 'wanted', 'priority'}) do asker[field] = ask[field] end
asker.granted, asker.heard, asker.expires = 0, now, now + ask.term

local count, running, granted = ask.count, 0, 0
local waiting, priorities = {}, {}
for _, process in ipairs(processes) do
  count = math.min(count, process.count)
  running, granted = running + process.running, granted + process.granted
  if process.wanted > 0 then
    local priority = tonumber(process.priority)
    if not waiting[priority] then
      waiting[priority] = {}
      table.insert(priorities, priority)
    end
    table.insert(waiting[priority], process)
  end
end
table.sort(priorities, function(a, b) return a > b end)

-- Share out all that is not running: by priority, and evenly among equals, who take turns.
-- A process whose share is not what it holds is told to call, and so to take it or give it up.
local unshared = now < settled and 0 or math.max(0, count - running)
local free = math.max(0, unshared - granted)
for _, priority in ipairs(priorities) do
  local equals = waiting[priority]
  for place, process in ipairs(equals) do
    local share = math.min(process.wanted, math.ceil(unshared / (#equals - place + 1)))
    unshared = unshared - share
    local more = math.min(share - process.granted, free)
    free = free - math.max(0, more)
    if process == asker then
      asker.granted = more
    elseif more ~= 0 then
      redis.call('PUBLISH', ask.channel .. process.id, '')
    end
  end
end

redis.call('HSET', KEYS[1], 'born', text(born), 'updated', text(now), 'settled', text(settled),
  'processes', cjson.encode(processes))
redis.call('EXPIRE', KEYS[1], KEEP)
return {text(now), asker.granted}
