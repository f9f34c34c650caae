"""What a queue asks of time. The real clock is in `real_clock.py`, the virtual one in `taskqueue.testing`."""

import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

NEVER = math.inf


class Sleeper(Protocol):
    """A queue, as its clock sees it."""

    name: str

    def read(self, look: Callable[..., T], *args: Any) -> T:
        """Call `look` under the queue's lock."""

    def ring(self, *, inline: bool) -> None:
        """Do what is due. The user code that results runs on this thread only if `inline`."""


class Alarm(Protocol):
    """Called with the sleeper's lock held."""

    def set(self, when: float) -> None:
        """Ring at `when`, and no longer at the time set before. Ringing early does no harm."""

    def close(self) -> list[threading.Thread]:
        """Stop for good. Returns the threads that are on their way out."""


class Clock(ABC):
    runs_itself = True

    @abstractmethod
    def now(self) -> float:
        """Seconds since some fixed instant. Never goes back."""

    @abstractmethod
    def alarm(self, sleeper: Sleeper) -> Alarm:
        """Make the alarm of one queue."""
