"""Runs `estimator.lua` in a real server against a model of an API, on simulated time."""

import json
from collections import deque

from taskqueue.redis._server import lua

_STEP = """
local step = cjson.decode(ARGV[1])
local state = step.state == '' and estimator.new(0) or cjson.decode(step.state)
for _, outcome in ipairs(step.outcomes) do estimator.ended(state, outcome) end
local gap = estimator.gap(state, 1e6)
local sample = estimator.started(state, step.since_last)
return {cjson.encode(state), tostring(gap), sample}
"""


def simulate(client, api, *, seconds, latency=0.05):
    """Returns how many calls the API served and refused, for a fleet that always has work."""
    step = client.register_script(lua("estimator.lua") + _STEP)
    state, now, last, counts, in_flight = b"", 0.0, 0.0, [0, 0], deque()
    while now < seconds:
        outcomes = []
        while in_flight and in_flight[0][0] <= now:
            ended, outcome = in_flight.popleft()
            outcomes.append(outcome)
            now = max(now, ended + outcome["wait"])
        request = {"state": state.decode(), "outcomes": outcomes, "since_last": now - last}
        state, gap, sample = step(args=[json.dumps(request)])
        refused, wait = api.answer(now)
        counts[refused] += 1
        outcome = {"sample": sample.decode(), "refused": refused, "duration": latency, "wait": wait or 0}
        in_flight.append((now + latency, outcome))
        last, now = now, now + float(gap)
    return counts
