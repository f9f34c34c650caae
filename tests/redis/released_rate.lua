-- Books starts against one or more limits, from all or none, by the server's clock.
--
-- Each limit is one hash: its `rate`; when it was `born`; its `latest` booked start; when the `next`
-- may be; its `cooldown`; and a log of what is `used`, in fields `first`..`last` of "expiry amount".
-- Starts are booked in order of asking, so nobody starves and the log needs no sorting.

local ask = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local KEEP = 10  -- Seconds for which a key outlives its use, so that losing it can be told from expiry.

local function text(number) return string.format('%.17g', number) end

local function entry(limit, index)
  local expiry, amount = string.match(redis.call('HGET', limit.key, index) or '0 0', '(%S+) (%S+)')
  return tonumber(expiry), tonumber(amount)
end

local function record(limit, start, amount)
  limit.last = limit.last + 1
  limit.used = limit.used + amount
  redis.call('HSET', limit.key, limit.last, text(start + ask.grace + limit.per) .. ' ' .. text(amount))
  limit.next = math.max(limit.next, start) + amount * limit.gap
end

local function earliest_fit(limit, start, amount)
  while limit.first <= limit.last do
    local expiry, spent = entry(limit, limit.first)
    if expiry > start and limit.used + amount <= limit.count * (1 + 1e-12) then return start end
    start = math.max(start, expiry)
    redis.call('HDEL', limit.key, limit.first)
    limit.first, limit.used = limit.first + 1, limit.used - spent
  end
  limit.used = 0
  return start
end

local FIELDS = {'born', 'latest', 'next', 'cooldown', 'used', 'first', 'last'}
local limits, cooldown, was_lost = ask.limits, math.max(ask.known_cooldown, now + ask.cooldown), false

for i, limit in ipairs(limits) do
  limit.key = KEYS[i]
  local stored = redis.call('HMGET', limit.key, 'rate', unpack(FIELDS))
  if stored[1] and stored[1] ~= limit.rate then return {'conflict', tostring(i), stored[1]} end
  local fresh = {now, 0, 0, 0, 0, 1, 0}
  for j, field in ipairs(FIELDS) do limit[field] = tonumber(stored[j + 1]) or fresh[j] end
  cooldown = math.max(cooldown, limit.cooldown)

  -- The asker remembers a start that we do not: the server restarted, empty or from an old snapshot.
  local reborn = limit.born > ask.known_at and limit.born < ask.known_start + limit.per + KEEP
  if reborn or (limit.born <= ask.known_at and limit.latest < ask.known_start) then
    was_lost = true
    local forgotten = math.max(reborn and limit.born or now, ask.known_start) + ask.grace
    -- Spacing alone keeps the window rule. Without it, the forgotten window may have been full.
    local wait = limit.gap > 0 and math.max(1, limit.amount) * limit.gap or limit.per
    limit.next = math.max(limit.next, forgotten + wait)
    limit.latest = math.max(limit.latest, ask.known_start)
  end
end

local function correct(fixes)
  for _, fix in ipairs(fixes) do
    local limit = limits[fix.limit]
    local expiry, amount = entry(limit, fix.index)
    if fix.debt > 0 then
      record(limit, math.max(now, limit.latest), fix.debt)
    elseif math.abs(expiry - fix.expiry) < 1e-6 and fix.amount < amount then
      redis.call('HSET', limit.key, fix.index, text(expiry) .. ' ' .. text(fix.amount))
      limit.used = limit.used - (amount - fix.amount)
      limit.next = limit.next - (amount - fix.amount) * limit.gap
    end
  end
end

correct(ask.corrections)

local reply = {'kept', text(now), text(cooldown)}
if ask.holding == 0 or was_lost or cooldown > math.max(ask.holding, now) then
  reply[1] = 'booked'
  correct(ask.if_void)
  for _ = 1, ask.starts do
    local start = cooldown
    for _, limit in ipairs(limits) do start = math.max(start, limit.latest, limit.next) end
    for _, limit in ipairs(limits) do start = earliest_fit(limit, start, limit.amount) end
    local booking = {text(start)}
    for _, limit in ipairs(limits) do
      limit.latest = start
      record(limit, start, limit.amount)
      table.insert(booking, tostring(limit.last))
    end
    table.insert(reply, booking)
  end
end

for _, limit in ipairs(limits) do
  limit.cooldown = cooldown
  local fields = {'rate', limit.rate}
  for _, field in ipairs(FIELDS) do
    table.insert(fields, field)
    table.insert(fields, text(limit[field]))
  end
  redis.call('HSET', limit.key, unpack(fields))
  local life = math.max(cooldown, limit.next, limit.latest + limit.per) - now + KEEP
  redis.call('EXPIRE', limit.key, string.format('%.0f', math.min(math.ceil(life), 1e10)))
end
return reply
