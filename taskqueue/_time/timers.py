"""Things that fall due, earliest first. Ties keep their order."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, Generic, TypeAlias, TypeVar

from .clock import NEVER

T = TypeVar("T")

# [when, serial, item]. It is a list so that the heap compares it in C, and cancelling can blank the item.
Timer: TypeAlias = list[Any]


class Timers(Generic[T]):
    def __init__(self) -> None:
        self.earliest = NEVER
        self._heap: list[Timer] = []
        self._last_serial = count()
        self._blanks = 0

    def set(self, when: float, item: T) -> Timer:
        timer = [when, next(self._last_serial), item]
        if when < self.earliest:
            self.earliest = when
        heappush(self._heap, timer)
        return timer

    def cancel(self, timer: Timer | None) -> None:
        if timer is not None and timer[2] is not None:
            timer[2] = None
            self._blanks += 1
            if 2 * self._blanks > len(self._heap):
                self.postpone(0.0)
            else:
                self._drop_leading_blanks()

    def due(self, now: float) -> Iterator[T]:
        """Each timer is cancelled after it is handled, so Ctrl-C loses none."""
        self._drop_leading_blanks()
        while self.earliest <= now:
            timer = self._heap[0]
            yield timer[2]
            self.cancel(timer)

    def postpone(self, seconds: float) -> None:
        heap = [timer for timer in self._heap if timer[2] is not None]
        for timer in heap if seconds else ():
            timer[0] += seconds
        heapify(heap)
        self._heap = heap
        self._blanks = 0
        self.earliest = heap[0][0] if heap else NEVER

    def __iter__(self) -> Iterator[T]:
        return (timer[2] for timer in self._heap if timer[2] is not None)

    def _drop_leading_blanks(self) -> None:
        heap = self._heap
        while heap and heap[0][2] is None:
            heappop(heap)
            self._blanks -= 1
        self.earliest = heap[0][0] if heap else NEVER
