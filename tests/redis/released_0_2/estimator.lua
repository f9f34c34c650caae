-- Finds a rate that nobody stated, from the starts and outcomes of the whole fleet. It calls no Redis command.
--
-- The rate is a little under the believed `limit`, plus a `probe` that successes double until the server
-- refuses. A run of refusals ends when a later start is accepted. The server was full at the end of this run
-- and of the one before, so what it accepted between the two measures its limit.

local estimator = {}

local FIRST_RATE, LOWEST_RATE, HIGHEST_RATE = 10, 0.1, 1e6
local CRUISE, FIRST_PROBE = 0.98, 0.005  -- Shares of the limit.
local FALLEN, RISEN, FAR = 0.95, 1.1, 1.15  -- Multiples of the limit that chance does not explain.
local HEAD_START = 0.08  -- This share of a rise goes into the next probe, as more may follow.
local DEEPEST_CUT = 8  -- Times, in one step.
-- About five doublings lie between two runs of refusals, and these keep the cost of a run near 2%.
local STARTS_PER_DOUBLING, COSTS_PER_DOUBLING = 24, 7
local KEEPING_UP = 1.25  -- Starts this much further apart than planned still show that the rate is wanted.
local OVERTAKING = 0.02  -- Seconds within which requests may swap places on their way to the server.
local STALL = 0.25  -- Seconds for which a busy machine may keep a start waiting. Any longer is idle time.
local LONGEST_GAP = 5  -- Between starts, while the server refuses them all.
local LONG_WINDOW = 5  -- A server that remembers for so many seconds refuses too late for any guess.
local OUTAGE = 120  -- A server that is shut for longer is down, which says nothing about its limit.

function estimator.new(known_rate)
  return {
    rate = known_rate > 0 and known_rate or FIRST_RATE,
    limit = known_rate,
    probe = known_rate > 0 and FIRST_PROBE * known_rate or FIRST_RATE,
    floor = 0,  -- The next cut stops here.
    probe_from = 0,  -- Starts up to this number belong to an earlier probe.
    starts = 0,
    clock = 0,  -- Seconds. It stands still while the fleet has no work.
    named_wait = 0,  -- What is left of a wait that the server asked for.
    lag = 1,  -- The mean time between starts, over the planned time.
    latency = 0,
    window = 0,  -- Seconds for which the server seems to remember a request.
    noise = 0,  -- The share of starts that it refuses at any rate.
    measured = 0,  -- The rate that it was last seen to accept.
    last_refused = 0,
    excess = 0,  -- Recent refusals that noise does not explain.
    span = {starts = 0, clock = 0, refusals = 0},  -- Where the measurement in progress began.
  }
end

-- The seconds between starts. While the server refuses everything, they grow with the time that it has.
function estimator.gap(state, ceiling)
  state.rate = math.min(CRUISE * state.limit + state.probe, ceiling, HIGHEST_RATE)
  state.is_at_ceiling = state.rate == math.min(ceiling, HIGHEST_RATE)
  state.gap = math.max(1 / state.rate, state.run and math.min(0.3 * state.run.shut_for, LONGEST_GAP) or 0)
  return state.gap
end

-- In starts. Full slots let them through in punctual bunches, so the mean must cover two latencies.
local function lag_memory(state) return math.max(8, 2 * state.latency * state.rate) end

-- Returns the sample to give to `ended` with the outcome.
function estimator.started(state, since_last)
  if state.starts > 0 then
    state.clock = state.clock + math.min(since_last, state.gap + state.latency + state.named_wait + STALL)
    state.named_wait = math.max(0, state.named_wait - since_last)
    local memory = lag_memory(state)
    state.lag = state.lag + (math.min(since_last / state.gap, memory) - state.lag) / memory
  end
  state.starts = state.starts + 1
  return cjson.encode({starts = state.starts, clock = state.clock, rate = state.rate, lag = state.lag})
end

-- A start was reserved and then given back.
function estimator.unused(state)
  state.starts, state.lag = state.starts - 1, state.lag + 1 / lag_memory(state)
end

local function grow_probe(state, sample)
  -- Slow enough to hear of an overshoot before it grows, and to pay for one only rarely.
  local feedback = state.refusal_latency or state.latency
  local doubling = math.max(0.25, 1.5 * feedback)
  if state.limit > 0 then
    local thrifty = math.min(math.max(STARTS_PER_DOUBLING / state.limit, state.window, 6 * feedback, 1), 30)
    -- A probe that gets far suggests that the limit rose.
    doubling = math.max(doubling, thrifty / (1 + 10 * state.probe / state.limit))
    if state.was_quota_spent then doubling = math.max(doubling, thrifty / 3) end
  end
  -- Each success stands for the time between two starts, so idle time raises nothing.
  state.probe = state.probe * 2 ^ math.min(1 / (sample.rate * doubling), state.limit > 0 and 0.1 or 0.4)
end

local function revise_limit(state, run, seconds, accepted)
  local before, was_in_doubt = state.limit, state.is_in_doubt
  local measured = math.min(accepted / seconds, run.first.rate)
  local seconds_lost = math.max(run.shut_for, run.wait)
  local is_quota_spent = seconds_lost > 1.5 + 2 * state.latency  -- Longer than a one-second window is shut.
  local repaid_in = COSTS_PER_DOUBLING * seconds_lost
  state.window = is_quota_spent and math.min(seconds, repaid_in) or math.max(0.95 * state.window, repaid_in)
  state.measured, state.is_in_doubt = measured, measured < FALLEN * before
  -- A hiccup or an outage looks the same as a fall, so ask twice. Brief waits are too common for that.
  local is_confirmed = was_in_doubt or seconds_lost > 0
  if is_quota_spent then is_confirmed = state.was_quota_spent end
  state.was_quota_spent = is_quota_spent
  if state.is_in_doubt and not is_confirmed then return end
  state.limit = math.max(measured, state.floor, LOWEST_RATE)
  state.floor = state.limit / DEEPEST_CUT

  -- A probe that got far spent most of the span under the limit, so the truth lies between the two.
  -- Noise hides the first refusals, so any probe then gets further.
  local got_far = run.first.starts > state.probe_from and run.first.rate > (FAR + 10 * state.noise) * before
  local refuses_late = is_quota_spent or state.window >= LONG_WINDOW + COSTS_PER_DOUBLING * run.wait
  if got_far and not refuses_late then
    local is_bold = measured > RISEN * before and (before > 0 or run.wait == 0)
    state.limit = math.max(state.limit, before + (is_bold and 0.5 or 0.3) * (run.first.rate - before))
    state.is_in_doubt = true
    if before > 0 then state.floor = math.max(before, measured) end  -- To fall back on if the guess is wrong.
  end
end

local function end_run(state, run, sample)
  local before, span = state.limit, state.span
  local last = sample.starts > run.last.starts and sample or run.last
  local starts, seconds = last.starts - span.starts, last.clock - span.clock
  local is_long_enough = seconds >= math.max(0.25, math.min(state.window, 1 + 2 * state.latency))
  if before == 0 or (is_long_enough and (starts >= 10 or span.refusals >= 5 or run.wait > 0)) then
    -- Retry-After is rounded up to whole seconds, so about one of them was not needed.
    local needed = math.max(seconds - math.min(run.wait, 0.95), seconds / 2, 1 / HIGHEST_RATE)
    if run.shut_for < OUTAGE then revise_limit(state, run, needed, starts - span.refusals) end
    state.span = {starts = last.starts, clock = last.clock, refusals = 0}
  end
  local rise = state.was_quota_spent and 0 or state.limit - before
  state.probe = math.max(FIRST_PROBE * state.limit, HEAD_START * rise)
  if state.limit == 0 then state.probe = FIRST_RATE end
  state.run, state.probe_from, state.excess = nil, state.starts, 0
end

local function note_refusal(state, sample, wait)
  state.span.refusals = state.span.refusals + 1
  state.named_wait = math.max(state.named_wait, wait)
  state.excess, state.last_refused = state.excess + 1, sample.starts
  local by_chance = state.limit == 0 and 2 or math.min(1 + 100 * state.noise, 5)
  if not state.run and wait == 0 and state.excess <= by_chance then return end

  local run = state.run or {first = sample, last = sample, wait = 0, shut_for = 0, refusals = 0}
  state.run = run
  run.refusals, run.wait = run.refusals + 1, math.max(run.wait, wait)
  if sample.starts > run.last.starts then run.last = sample end
  local length = run.last.clock - run.first.clock
  -- It is shut if it refuses all. Not quite all are known yet, as outcomes arrive out of order.
  if run.refusals >= 0.8 * (run.last.starts - run.first.starts + 1) and length > state.latency then
    run.shut_for = length
  end
end

function estimator.ended(state, outcome)
  local sample = cjson.decode(outcome.sample)
  -- It has been measured already, or is from before the server lost its data.
  if sample.starts <= state.span.starts or sample.clock > state.clock + OVERTAKING then return end
  -- A limit refuses nothing at a rate that it was seen to accept. If it has fallen, it refuses in clusters.
  if sample.rate <= state.measured and math.abs(sample.starts - state.last_refused) > 3 then
    state.noise = state.noise + ((outcome.refused and 1 or 0) - state.noise) / 60
  end
  state.noise = 0.9995 * state.noise  -- So that a mistaken belief in it cannot last.
  if outcome.refused then
    state.refusal_latency = 0.8 * (state.refusal_latency or outcome.duration) + 0.2 * outcome.duration
    return note_refusal(state, sample, outcome.wait)
  end
  state.latency = state.latency + (outcome.duration - state.latency) * (state.latency > 0 and 0.1 or 1)
  state.excess = math.max(0, state.excess - 0.02 - 2 * state.noise)
  local run = state.run
  if run then
    if sample.clock >= run.first.clock + math.max(OVERTAKING, run.wait) then end_run(state, run, sample) end
  elseif sample.starts > state.probe_from and sample.lag < KEEPING_UP and not state.is_at_ceiling then
    grow_probe(state, sample)
  end
end
