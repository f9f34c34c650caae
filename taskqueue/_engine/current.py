"""What a task can know about itself."""

from collections.abc import Callable
from typing import Any

from .._runners.running import get_running
from .._scheduling.job import Attempt
from .._support import checks
from .._support.checks import Duration
from .attempts import Attempts
from .task import Latch


class Signal:
    """Set when the attempt is aborted or runs out of time. A thread should then return soon."""

    def __init__(self, latch: Latch, attempt: Attempt) -> None:
        self._latch = latch
        self._attempt = attempt

    def is_set(self) -> bool:
        return self._latch.done()

    def wait(self, timeout: Duration | None = None) -> bool:
        """Sleep until the signal is set or `timeout` real seconds pass. Returns `is_set()`."""
        return self._latch._wait(checks.optional_seconds("timeout", timeout, zero=True))

    @property
    def reason(self) -> Any:
        """What was given to `abort`, or the `TaskTimeout`."""
        return self._attempt.stop_reason and self._attempt.stop_reason[0]

    def add_callback(self, fn: Callable[[], object]) -> None:
        """Call `fn()` when the signal is set, or now if it is: to close a socket, say."""
        checks.hook("fn", fn, optional=False)
        self._latch.add_done_callback(lambda _: fn())


class Current:
    """The attempt that is running, as `current()` gives it."""

    def __init__(self, attempts: Attempts, attempt: Attempt) -> None:
        self._attempts = attempts
        self._attempt = attempt

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self._attempt.number

    @property
    def signal(self) -> Signal:
        self._attempt.watches_signal = True
        return Signal(self._attempts.signal_of(self._attempt), self._attempt)

    def set_cost(self, cost: float | None = None, /, **units: float) -> None:
        """Say what this attempt really cost: `set_cost(tokens=900)`, or a plain number.

        What is left of the estimate is given back. An overspend is a debt that later starts wait for.

        Raises:
            ValueError: No limit counts that unit.
        """
        real: dict[str | None, float] = {u: checks.amount(u, n, zero=True) for u, n in units.items()}
        if cost is not None:
            real[None] = checks.amount("cost", cost, zero=True)
        self._attempts.set_cost(self._attempt, real)


def current() -> Current:
    """The attempt that this code is running in.

    Raises:
        RuntimeError: It is not running in a task, or the task was sent to another process.
    """
    running = get_running()
    if running is None:
        raise RuntimeError(
            "current() works only inside a task or a slot(), in the process that owns its queue"
        )
    return Current(running[0], running[1])
