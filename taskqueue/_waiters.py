"""Everything we know about the private side of `concurrent.futures.Future`.

`wait` and `as_completed` lock a future's `_condition`, read its `_state` and join its `_waiters`.
Building those for every task is most of what the standard executor costs, so a `Task` builds them
on first use, as a mirror that is brought up to date under its own lock.
"""

import sys
import threading
from concurrent.futures import Future
from concurrent.futures._base import CANCELLED_AND_NOTIFIED, FINISHED, PENDING
from typing import Any, Protocol, TypeVar

from ._safety.interrupts import ctrl_c, holding

T = TypeVar("T")


class Waited(Protocol):
    def wait_began(self, waiter: object) -> None: ...

    def wait_ended(self, waiter: object) -> None: ...


class _Waiters(list[Any]):
    """Joining and leaving this list is the only sign that `wait` gives of blocking a thread."""

    __slots__ = ("_waited",)

    def __init__(self, waited: Waited) -> None:
        self._waited = waited

    def append(self, waiter: Any) -> None:
        super().append(waiter)
        self._waited.wait_began(waiter)

    def remove(self, waiter: Any) -> None:
        super().remove(waiter)
        self._waited.wait_ended(waiter)
        _, error, trace = sys.exc_info()
        if isinstance(error, KeyboardInterrupt) and trace and trace.tb_frame is sys._getframe(1):
            ctrl_c.is_fresh = True  # It is passing through `as_completed`.


class _Mirror:
    __slots__ = ("lock", "state", "waiters")

    def __init__(self, waited: Waited) -> None:
        self.lock = threading.RLock()
        self.state = PENDING
        self.waiters = _Waiters(waited)


class Waitable(Future[T]):
    def _waited(self) -> Waited:
        raise NotImplementedError

    def _has_failed(self) -> bool:
        raise NotImplementedError

    @property
    def _condition(self) -> threading.RLock:  # type: ignore[override]
        if self.done():
            self._update_mirror()  # Its callback may be waiting behind a slow one.
        return self._mirror().lock

    @property
    def _state(self) -> str:  # type: ignore[override]
        return self._mirror().state

    @property
    def _waiters(self) -> list[Any]:  # type: ignore[override]
        return self._mirror().waiters

    def _call_first(self, callback: Any) -> None:
        raise NotImplementedError

    def _mirror(self) -> _Mirror:
        fields = self.__dict__
        mirror: _Mirror | None = fields.get("_mirrored")
        if mirror is None:
            mirror = fields.setdefault("_mirrored", _Mirror(self._waited()))
            self._call_first(Waitable._update_mirror)
        return mirror

    def _update_mirror(self) -> None:
        mirror = self._mirror()
        holding(mirror.lock, self._tell_waiters, mirror)

    def _tell_waiters(self, mirror: _Mirror) -> None:
        if mirror.state != PENDING:
            return
        mirror.state = CANCELLED_AND_NOTIFIED if self.cancelled() else FINISHED
        for waiter in mirror.waiters:
            if self.cancelled():
                waiter.add_cancelled(self)
            elif self._has_failed():
                waiter.add_exception(self)
            else:
                waiter.add_result(self)
