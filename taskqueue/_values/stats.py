from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal, TypeAlias

Reason: TypeAlias = Literal["concurrency", "rate", "cooldown", "outage", "backoff", "key", "budget", "paused"]


class State(str, Enum):
    """Where a queue is in its life. Each member equals its own name in lower case."""

    RUNNING = "running"
    PAUSED = "paused"
    STOPPED = "stopped"
    ABORTED = "aborted"
    FAILED = "failed"
    CLOSED = "closed"

    def __str__(self) -> str:
        return self.value


class Counters:
    """The running counts of a queue or a key, under the names that they have in `Stats`."""

    def __init__(self) -> None:
        self.started = self.succeeded = self.failed = self.throttled = self.retried = self.cancelled = 0
        self.rate_increases = self.rate_decreases = self.cooldowns = 0
        self.cooldown_total = 0.0

    def of_limits(self) -> dict[str, Any]:
        """The counts that are about limits, and not about attempts."""
        names = ("rate_increases", "rate_decreases", "cooldowns", "cooldown_total")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class RequestStats:
    """The attempts of attached requests, counted as `Stats` counts those of tasks."""

    started: int = 0
    succeeded: int = 0
    failed: int = 0
    retried: int = 0
    cancelled: int = 0


@dataclass(frozen=True)
class Stats:
    """A queue at one instant. Counters only grow, and stop once it is aborted or failed.

    Attributes:
        state: Where the queue is in its life.
        rate: Starts per interval that the first limit allows now, or `None`.
        concurrency: The cap now in force, or `None`.
        limited_by: What holds the waiting tasks back, or `None` if none waits.
        waiting: The same as `queue.size`.
        running: The same as `queue.pending`.
        cooldown_remaining: Seconds until the queue's cooldown ends, or 0.
        started: Attempts begun, by tasks and blocks.
        succeeded: Attempts that succeeded.
        failed: Attempts that failed, whether or not a retry followed.
        throttled: Failed attempts that meant "too fast", those of requests included.
        retried: Failed attempts that were given another try.
        cancelled: Tasks cancelled one by one, as opposed to dropped with their queue.
        rate_increases: Times an adaptive rate went up.
        rate_decreases: Times an adaptive rate went down.
        cooldowns: Cooldowns that moved the end later.
        cooldown_total: The seconds they added.
        requests: What `started` and the like say of tasks, for attached requests.
        spent: The total so far in each unit: "calls", those of `cost`, and what the replies of models state.
    """

    state: State
    rate: float | None
    concurrency: int | None
    limited_by: Reason | None
    waiting: int
    running: int
    cooldown_remaining: float
    started: int
    succeeded: int
    failed: int
    throttled: int
    retried: int
    cancelled: int
    rate_increases: int
    rate_decreases: int
    cooldowns: int
    cooldown_total: float
    requests: RequestStats = RequestStats()
    spent: Mapping[str, float] = field(default_factory=dict, hash=False)


def describe_amount(unit: str, amount: float) -> str:
    if unit == "usd":
        return f"${amount:,.2f}" if amount >= 0.1 else f"${amount:.2g}"
    return f"{amount:,.0f} {unit}" if amount >= 100 else f"{amount:.3g} {unit}"


def describe_spending(spent: Mapping[str, float]) -> str:
    """Such as "1,200 calls, 54,000 tokens, $0.32". It is empty if only calls were counted."""
    units = sorted(spent.keys() - {"input_tokens", "output_tokens"}, key=lambda unit: (unit != "calls", unit))
    return ", ".join(describe_amount(unit, spent[unit]) for unit in units) if len(units) > 1 else ""
