"""Whether a failed task is tried again, and how long after."""

import sys
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from .._support import checks
from .._support.checks import Duration
from .failure import On, check_on

_LONGEST = sys.float_info.max / 4  # Still finite after jitter, and when added to the time.


def _draw() -> float:
    import random  # It is slow to import, and only jitter needs it.

    return random.random()


@dataclass(frozen=True, init=False)
class Backoff:
    """How long each retry waits. Make one with `fixed`, `linear` or `exponential`.

    The delay is capped at `max_delay`, moved up or down by at most the fraction `jitter`, and capped again.
    """

    growth: Literal["fixed", "linear", "exponential"]
    base: float
    max_delay: float | None
    jitter: float
    random: Callable[[], float]

    def __init__(
        self,
        growth: Literal["fixed", "linear", "exponential"],
        base: Duration,
        max_delay: Duration | None = None,
        jitter: float = 0,
        random: Callable[[], float] = _draw,
    ) -> None:
        if growth not in ("fixed", "linear", "exponential"):
            raise ValueError(f"growth must be 'fixed', 'linear' or 'exponential', not {growth!r}")
        if not 0 <= checks.number("jitter", jitter, "a number from 0 to 1") <= 1:
            raise ValueError(f"jitter must be a number from 0 to 1, not {jitter!r}")
        checks.hook("random", random, optional=False)
        vars(self).update(
            growth=growth,
            base=checks.seconds("base", base, zero=True),
            max_delay=checks.optional_seconds("max_delay", max_delay, zero=True),
            jitter=float(jitter),
            random=random,
        )

    @classmethod
    def fixed(
        cls,
        base: Duration,
        max_delay: Duration | None = None,
        jitter: float = 0,
        random: Callable[[], float] = _draw,
    ) -> "Backoff":
        """Every retry waits `base`."""
        return cls("fixed", base, max_delay, jitter, random)

    @classmethod
    def linear(
        cls,
        base: Duration,
        max_delay: Duration | None = None,
        jitter: float = 0,
        random: Callable[[], float] = _draw,
    ) -> "Backoff":
        """Retry n waits `base * n`."""
        return cls("linear", base, max_delay, jitter, random)

    @classmethod
    def exponential(
        cls,
        base: Duration,
        max_delay: Duration | None = None,
        jitter: float = 0,
        random: Callable[[], float] = _draw,
    ) -> "Backoff":
        """Retry n waits `base * 2 ** (n - 1)`."""
        return cls("exponential", base, max_delay, jitter, random)

    def delay(self, retry: int) -> float:
        """Seconds before retry number `retry`, counted from 1."""
        factor = {"fixed": 1, "linear": retry, "exponential": 2.0 ** min(retry - 1, 1023)}[self.growth]
        cap = _LONGEST if self.max_delay is None else self.max_delay
        return min(min(self.base * factor, cap) * (1 + self._spread()), cap)

    def _spread(self) -> float:
        if not self.jitter:
            return 0
        try:
            draw = self.random()
            return self.jitter * (2 * draw - 1) if 0 <= draw <= 1 else 0
        except Exception:
            return 0


@dataclass(frozen=True)
class Retry:
    """Run a failing task again, up to `times` more times.

    Args:
        times: Retries after the first attempt.
        on: Which failures to retry: an exception class, a tuple of them, or a function of the
            `Failure` that returns `True`. By default, all.
        backoff: How long to wait first. By default, not at all.
    """

    times: int
    _: KW_ONLY
    on: On | None = None
    backoff: Backoff | None = None

    def __post_init__(self) -> None:
        vars(self)["times"] = checks.count("times", self.times, least=0)
        check_on(self.on)
        if self.backoff is not None and not isinstance(self.backoff, Backoff):
            raise TypeError(f"backoff must be a Backoff, such as Backoff.fixed(1), not {self.backoff!r}")
