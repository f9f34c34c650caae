-- Reserves starts against one or more limits, from all or none, by the server's clock.
--
-- Each limit is one hash: its `rate`; when it was `born`; its `latest` reserved start; when the `next`
-- may be; its `cooldown`; and a log of what is `used`, in fields `first`..`last` of "expiry amount".
-- Those fields are a released format. Starts are reserved in order of time, so the log needs no sorting.
--
-- A start is reserved only when it is near. Until then the asker stands in the hash's `line`, and is told
-- when to ask again. That lets a process with a higher priority go first.

local ask = cjson.decode(ARGV[1])
local time = redis.call('TIME')
local now = time[1] + time[2] / 1e6
local priority = tonumber(ask.priority)
local KEEP = 10  -- Seconds for which a key outlives its use, so that losing it can be told from expiry.
local KEEP_PACE = 3600
local FINDERS_TERM = 1  -- Seconds for which one process hears the reports of all, for an automatic rate.
local ASK_WITHIN = 0.25  -- So that a process in line soon hears of a refund, or that another has left.

local function text(number) return string.format('%.17g', number) end

-- The log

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

local function forget_until(limit, start)
  while limit.first <= limit.last do
    local expiry, amount = entry(limit, limit.first)
    if expiry > start then return end
    redis.call('HDEL', limit.key, limit.first)
    limit.first, limit.used = limit.first + 1, limit.used - amount
  end
  limit.used = 0
end

local function earliest_fit(limit, start)
  local used, index = limit.used, limit.first
  while limit.amount > 0 and index <= limit.last and used + limit.amount > limit.count * (1 + 1e-12) do
    local expiry, amount = entry(limit, index)
    start, used, index = math.max(start, expiry), used - amount, index + 1
  end
  return start
end

local function correct(limit, fix)
  if fix.debt > 0 then return record(limit, math.max(now, limit.latest), fix.debt) end
  local expiry, amount = entry(limit, fix.index)
  local freed = math.abs(expiry - fix.expiry) < 1e-6 and math.max(0, amount - fix.amount) or 0
  if freed > 0 then
    redis.call('HSET', limit.key, fix.index, text(expiry) .. ' ' .. text(fix.amount))
    limit.used = limit.used - freed
  end
  -- An automatic rate's log is too short to tell, and it only ever gives back a whole start.
  if limit.pace then freed = 1 end
  limit.next = limit.next - freed * limit.gap
  if fix.is_call then limit.next_call = limit.next_call - freed * limit.gap end
  if fix.was_used and freed > 0 then limit.refunded_at = now end
end

-- An automatic rate. Its `pace` is the rate, the gap between starts and the believed limit.

local function follow_finder(limit)
  local stored = redis.call('HMGET', limit.key, 'pace', 'finder', 'finder_until', 'reports', 'estimate')
  limit.finder, limit.finder_until = stored[2], tonumber(stored[3]) or 0
  limit.reports = cjson.decode(stored[4] or '[]')
  for _, report in ipairs(ask.reports) do table.insert(limit.reports, report) end
  limit.pace = ask.pace
  if stored[1] and not (limit.finder == ask.id and ask.is_finder) then
    limit.pace = cjson.decode(stored[1])
  elseif stored[5] and not stored[1] then  -- Version 0.2 kept what it had found there.
    local estimate = cjson.decode(stored[5])
    limit.pace = {estimate.rate, 1 / estimate.rate, estimate.limit}
  end
  limit.gap = math.max(limit.pace[2], 1 / limit.ceiling)
end

-- The pace, and any reports if the asker is the one to hear them. One that is closed hands that on.
local function news_for_finder(limit)
  local is_finder = limit.finder == ask.id or now >= limit.finder_until
  local news = cjson.encode({limit.pace, is_finder and limit.reports})
  if is_finder then
    redis.call('HSET', limit.key, 'finder', ask.id, 'finder_until', text(ask.is_closed and 0 or now + FINDERS_TERM))
  end
  redis.call('HSET', limit.key, 'pace', cjson.encode(limit.pace), 'reports', cjson.encode(is_finder and {} or limit.reports))
  return news
end

-- Loading

local FIELDS = {'born', 'latest', 'next', 'cooldown', 'used', 'first', 'last',
  'next_call', 'refunded_at', 'top_priority', 'top_until'}
local limits, automatic = ask.limits, nil
local cooldown = math.max(ask.known_cooldown, now + ask.cooldown)

-- The asker remembers a start that we do not: the server restarted, empty or from an old snapshot.
local function make_up_for_lost_data(limit)
  local reborn = limit.born > ask.known_at and limit.born < ask.known_start + limit.per + KEEP
  if reborn or (limit.born <= ask.known_at and limit.latest < ask.known_start) then
    local forgotten = math.max(reborn and limit.born or now, ask.known_start) + ask.grace
    -- Spacing alone keeps the window rule. Without it, the forgotten window may have been full.
    local wait = limit.gap > 0 and math.max(1, limit.amount) * limit.gap or limit.per
    limit.next = math.max(limit.next, forgotten + wait)
    limit.latest = math.max(limit.latest, ask.known_start)
  end
end

for i, limit in ipairs(limits) do
  limit.key, limit.amount = KEYS[i], ask.amounts[i]
  local stored = redis.call('HMGET', limit.key, 'rate', 'line', unpack(FIELDS))
  if stored[1] and stored[1] ~= limit.rate then return {'conflict', i, stored[1]} end
  local fresh = {born = now, first = 1}
  for j, field in ipairs(FIELDS) do limit[field] = tonumber(stored[j + 2]) or fresh[field] or 0 end
  limit.line = cjson.decode(stored[2] or '[]')
  cooldown = math.max(cooldown, limit.cooldown)

  if limit.rate == 'auto' then
    automatic = limit
    follow_finder(limit)
  end
  make_up_for_lost_data(limit)
end

for _, fix in ipairs(ask.corrections) do correct(limits[fix.limit], fix) end

-- The line. Each place in it has a `priority`, the `span` of seconds that its start will take, and when it is
-- `due`. A place with no span has just been served and has more to come: it holds back only lower priorities.

local function next_start()
  local start = cooldown
  for _, limit in ipairs(limits) do
    start = math.max(start, limit.latest)
    -- Calls keep their own distance, or tasks that refund their starts together would send together.
    if limit.amount > 0 then start = math.max(start, limit.next, ask.is_call and limit.next_call or 0) end
  end
  for _, limit in ipairs(limits) do start = earliest_fit(limit, start) end
  return start
end

-- Returns whether the asker may reserve `start` now, and otherwise when it is due.
local function turn(limit, start)
  if limit.amount == 0 and start <= now + ask.lead then return true, now end
  local span_ahead, due, outranked, is_behind_asker, since = 0, now, false, false, now
  for _, place in ipairs(limit.line) do
    local other = tonumber(place.priority)
    if place.id == ask.id then
      is_behind_asker, since = place.span > 0, place.since
    elseif now < place.late_at and (other > priority or (other == priority and not is_behind_asker)) then
      span_ahead, outranked = span_ahead + place.span, outranked or other > priority
      if place.span > 0 then due = math.max(due, place.due) end
    end
  end
  -- A higher priority that was here lately may be back at any moment, so leave each start open for longer.
  local lead = (now < limit.top_until and priority < limit.top_priority) and ask.short_lead or ask.lead
  -- In bursts, those ahead go first, but then leave no gap.
  local expected = limit.gap > 0 and math.max(start, limit.next + span_ahead) or start
  local is_near = (limit.gap > 0 and expected or start + span_ahead) <= now + lead
  if is_near and not outranked then return true, now end
  -- Nobody knows for how long a higher priority will go on, so ask less often the longer it has.
  local pause = outranked and math.max(ask.lead / 2, (now - since) / 10) or ask.lead / 10
  return false, math.max(due, now + pause, expected - 0.75 * lead)
end

-- A refund frees time that passes before the line hears of it. That is made up for, though idle time is not.
local function excused_lateness(limit, is_replacement)
  if is_replacement then return math.huge end
  if now > limit.refunded_at + 2 * ASK_WITHIN then return 0 end
  for _, place in ipairs(limit.line) do
    if place.id == ask.id and now < place.late_at then return ASK_WITHIN end
  end
  return 0
end

local function update_line(limit, is_waiting, due)
  local line, own = {}, nil
  for _, place in ipairs(limit.line) do
    if place.id == ask.id then
      if is_waiting and place.span > 0 then own = place; table.insert(line, own) end
    elseif now < place.late_at + KEEP then
      table.insert(line, place)
    end
  end
  if not own and (is_waiting or ask.has_more) then
    own = {id = ask.id, since = now}
    table.insert(line, own)
  end
  if own then
    local span = limit.amount * (limit.gap > 0 and limit.gap or limit.per / limit.count)
    own.priority, own.span, own.due = ask.priority, is_waiting and span or 0, due
    -- One that is frozen or dead keeps its place for a while, but holds nobody back.
    own.late_at = math.min(due, now + ASK_WITHIN) + 2 * ask.lead
  end
  limit.line = line
end

local reserved, due = {}, now
for _, limit in ipairs(limits) do forget_until(limit, now) end
while #reserved < ask.starts do
  local start, is_turn = next_start(), true
  -- A start that takes the place of a refunded one has had its turn.
  local is_replacement = #reserved < ask.refunds and start <= now + ask.lead
  for _, limit in ipairs(not is_replacement and limits or {}) do
    local may, due_here = turn(limit, start)
    is_turn, due = is_turn and may, math.max(due, due_here)
  end
  if not is_turn then break end
  local reservation = {text(start)}
  if automatic then table.insert(automatic.reports, {text(start), 'started'}) end
  for _, limit in ipairs(limits) do
    limit.latest = start
    if priority >= limit.top_priority or now >= limit.top_until then
      limit.top_priority, limit.top_until = priority, start + 1
    end
    forget_until(limit, start)
    local made_up = math.min(math.max(0, start - limit.next), excused_lateness(limit, is_replacement))
    record(limit, start, limit.amount)
    limit.next = limit.next - made_up
    if ask.is_call then limit.next_call = math.max(limit.next_call, start) + limit.amount * limit.gap end
    table.insert(reservation, limit.last)
  end
  table.insert(reserved, reservation)
end
local is_waiting = ask.starts > 0 and #reserved == 0

-- Saving

local news = automatic and news_for_finder(automatic) or ''
for _, limit in ipairs(limits) do
  update_line(limit, is_waiting, is_waiting and due or limit.latest)
  limit.cooldown = cooldown
  local fields = {'rate', limit.rate, 'line', cjson.encode(limit.line)}
  for _, field in ipairs(FIELDS) do
    table.insert(fields, field)
    table.insert(fields, text(limit[field]))
  end
  redis.call('HSET', limit.key, unpack(fields))
  local life = math.max(now, cooldown, limit.next, limit.latest + limit.per) - now
  life = life + (limit.pace and KEEP_PACE or KEEP)
  redis.call('EXPIRE', limit.key, string.format('%.0f', math.min(math.ceil(life), 1e10)))
end

return {text(now), text(cooldown), text(math.min(due, now + ASK_WITHIN)), news, unpack(reserved)}
