"""The interface between the scheduler and every kind of rate."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from threading import Thread
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._clock import NEVER
from .._failure import On

# What one start is charged, by unit. `None` is the unit of limits that have none.
Cost: TypeAlias = Mapping[str | None, float]
ONE_START: Cost = {None: 1}

# How late a start may be and keep its place in an even schedule. A timer is coarser than the gaps
# of a fast rate, and a thread may wait 5 ms for the GIL; anything later is idle time and earns nothing.
CATCH_UP = 0.008


class Permit:
    """One start's claim on one meter. It is granted, then entered or forgone, then ended."""

    __slots__ = ("amount", "at", "mark", "meter", "runner")

    def __init__(self, meter: "Meter", amount: float, at: float, runner: Hashable = None) -> None:
        self.meter = meter
        self.amount = amount
        self.at = at
        self.runner = runner
        self.mark: Any = None


class Outcome(NamedTuple):
    failed: bool
    refused: bool  # It failed with what this meter takes for a rate error.
    cooldown: float | None


SUCCEEDED = Outcome(False, False, None)


class MeterOwner(Protocol):
    """The queue, as a meter sees it."""

    def rate_changed(self, hook: Callable[[Any], object] | None, old: float, new: float) -> None:
        """Count the change, and have `hook` told of it."""

    def meter_failed(self, error: BaseException) -> None:
        """The meter cannot go on, so the queue fails."""

    def startable(self) -> int:
        """How many tasks could start now, were it not for the rate."""

    def update(self, action: Callable[[float], None]) -> None:
        """From a thread of the meter's own: call `action(now)` as the queue calls the meter."""


class Limit(ABC):
    """A rate, as a frozen setting that any number of queues may use."""

    unit: str | None = None
    remote = False

    @property
    def largest_cost(self) -> float:
        return NEVER

    def check_among(self, together: tuple["Limit", ...]) -> None:
        """Raise if this limit cannot be used with those."""

    @abstractmethod
    def meter(self, owner: MeterOwner, together: tuple["Limit", ...]) -> "Meter | None":
        """Start a count. `None` means that the meter of another limit in `together` keeps it."""


class Meter(ABC):
    """One queue's count against a limit: how long until this cost fits, and take it."""

    unit: str | None = None
    rate: float  # Starts per `period`, now.
    period: float
    on: On | None = None  # Which failures are rate errors, for meters that care.
    decides = False  # Whether it ever has a `next_decision`.
    next_decision = NEVER
    remote = False
    unreachable = False
    remote_cooldown = -NEVER

    def __init__(self) -> None:
        self._unentered: dict[Hashable, int] = {}

    @abstractmethod
    def ready_at(self, cost: Cost, now: float) -> float:
        """When `cost` fits. `NEVER` means that time alone will not do it."""

    @abstractmethod
    def grant(self, cost: Cost, runner: Hashable, now: float) -> Permit:
        """Spend `cost`, which fits. Subclasses count the permit with `_expect`."""

    @abstractmethod
    def correct(self, permit: Permit, cost: Cost, now: float) -> None:
        """The start really cost this much."""

    @property
    @abstractmethod
    def gap_after_last(self) -> float:
        """The seconds of schedule that the latest start took up."""

    def is_stalled(self, runner: Hashable) -> bool:
        """Whether `runner` sits on so many permits that more would come out as a burst."""
        unentered = self._unentered.get(runner)
        return unentered is not None and unentered * self.gap_after_last >= CATCH_UP

    def _expect(self, permit: Permit) -> None:
        self._unentered[permit.runner] = self._unentered.get(permit.runner, 0) + 1

    def enter(self, permit: Permit, now: float, *, forgone: bool) -> None:
        """The callable is being entered, or (`forgone`) never will be."""
        left = self._unentered.pop(permit.runner, 1) - 1
        if left:
            self._unentered[permit.runner] = left
        permit.runner = None

    def recount(self, unentered: list[Permit]) -> None:
        """After an interruption: these are all the permits not yet entered."""
        self._unentered.clear()
        for permit in unentered:
            if permit.meter is self:
                self._expect(permit)

    def quiet_at(self) -> float:
        """When a new meter would do as well as this one, if nothing more starts."""
        return -NEVER

    def ended(self, permit: Permit, outcome: Outcome | None, now: float) -> None:
        """The attempt is over. `outcome` is `None` if it says nothing about the rate."""

    def decide(self, now: float, has_work: bool) -> None:
        """Called once `next_decision` has come."""

    def cool(self, until: float, now: float) -> None:
        """A cooldown began or grew."""

    def interrupt(self) -> None:
        """The queue was paused or stopped."""

    def inherit(self, old: "Meter", *, sole_heir: bool) -> None:
        """This meter replaces `old`, whose recent starts still count."""

    def close(self) -> list[Thread]:
        """The meter will be asked for nothing more. Returns its threads, which are on their way out."""
        return []
