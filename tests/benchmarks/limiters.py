"""Models of the ways servers limit requests.

They read no clock and take no lock: a simulation passes its own time, and a real server passes
`time.monotonic()` under a lock of its own. `now` must never go back.
"""

import bisect
import math
import random
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Limiter(Protocol):
    def take(self, now: float) -> float:
        """Admit a request and return 0, or refuse it and return the seconds until there is room."""


class TokenBucket:
    """Holds up to `burst` tokens, starts full, and gains `rate` of them a second."""

    def __init__(self, rate: float, burst: float) -> None:
        self._rate = rate
        self._burst = burst
        self._tokens = burst
        self._updated = -math.inf

    def take(self, now: float) -> float:
        self._tokens = min(self._burst, self._tokens + (now - self._updated) * self.rate_at(now))
        self._updated = now
        if self._tokens < 1:
            return (1 - self._tokens) / self.rate_at(now)
        self._tokens -= 1
        return 0.0

    def rate_at(self, now: float) -> float:
        return self._rate


class LeakyBucket(TokenBucket):
    """nginx's `limit_req` with `nodelay`, where `burst` counts the requests beyond the first."""

    def __init__(self, rate: float, burst: int) -> None:
        super().__init__(rate, burst + 1)


class MovingLimit(LeakyBucket):
    """A leaky bucket that follows `stages` of (rate, seconds) from `start`, and stays at the last rate."""

    def __init__(self, stages: Sequence[tuple[float, float]], burst: int, start: float = 0.0) -> None:
        super().__init__(stages[0][0], burst)
        self._rates = [rate for rate, _ in stages]
        self._changes: list[float] = []
        for _, seconds in stages[:-1]:
            start += seconds
            self._changes.append(start)

    def rate_at(self, now: float) -> float:
        return self._rates[bisect.bisect_right(self._changes, now)]


class SlidingWindow:
    """Admits `count` requests in any `length` seconds."""

    def __init__(self, count: int, length: float) -> None:
        self._length = length
        self._expiries = deque([-math.inf] * count, maxlen=count)

    def take(self, now: float) -> float:
        if now < self._expiries[0]:
            return self._expiries[0] - now
        self._expiries.append(now + self._length)
        return 0.0


class FixedWindow:
    """Admits `count` requests in each `length` seconds, counted from `start`."""

    def __init__(self, count: int, length: float, start: float = 0.0) -> None:
        self._count = count
        self._length = length
        self._start = start
        self._ends = -math.inf
        self._left = 0

    def take(self, now: float) -> float:
        if now >= self._ends:
            self._ends = self._start + ((now - self._start) // self._length + 1) * self._length
            self._left = self._count
        if not self._left:
            return self._ends - now
        self._left -= 1
        return 0.0


@dataclass
class Outage:
    """Refuses everything from `begins` until `ends`, and otherwise asks `limiter`."""

    limiter: Limiter
    begins: float
    ends: float

    def take(self, now: float) -> float:
        return self.ends - now if self.begins <= now < self.ends else self.limiter.take(now)


class Answer(NamedTuple):
    refused: bool
    retry_after: int | None = None


class Server:
    """Answers as `limiter` says, and refuses a share `noise` of what it admits, with no header."""

    def __init__(
        self, limiter: Limiter, *, retry_after: bool = False, noise: float = 0.0, seed: int = 0
    ) -> None:
        self._limiter = limiter
        self._retry_after = retry_after
        self._noise = noise
        self._random = random.Random(seed)

    def answer(self, now: float) -> Answer:
        if wait := self._limiter.take(now):
            return Answer(True, math.ceil(wait) if self._retry_after else None)
        return Answer(self._random.random() < self._noise)
