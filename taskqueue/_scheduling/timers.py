"""Things that fall due, earliest first. Ties keep their order."""

from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from itertools import count
from typing import Any, Generic, TypeAlias, TypeVar

from .._clock import NEVER

T = TypeVar("T")

# [when, serial, item]. A list, so that the heap compares it in C and cancelling can blank the item.
Booking: TypeAlias = list[Any]


class Timetable(Generic[T]):
    def __init__(self) -> None:
        self.bookings: list[Booking] = []
        self._serials = count()
        self._blanks = 0

    def book(self, when: float, item: T) -> Booking:
        booking = [when, next(self._serials), item]
        heappush(self.bookings, booking)
        return booking

    def cancel(self, booking: Booking) -> None:
        if booking[2] is None:
            return
        booking[2] = None
        self._blanks += 1
        if 2 * self._blanks > len(self.bookings):
            self._rebuild(0.0)

    def earliest(self) -> float:
        heap = self.bookings
        while heap and heap[0][2] is None:
            heappop(heap)
            self._blanks -= 1
        return heap[0][0] if heap else NEVER

    def due(self, now: float) -> Iterator[T]:
        """Each booking is cancelled after it is handled, so an interruption loses none."""
        while self.earliest() <= now:
            booking = self.bookings[0]
            yield booking[2]
            self.cancel(booking)

    def postpone(self, seconds: float) -> None:
        self._rebuild(seconds)

    def members(self) -> list[T]:
        return [booking[2] for booking in self.bookings if booking[2] is not None]

    def _rebuild(self, shift: float) -> None:
        heap = [booking for booking in self.bookings if booking[2] is not None]
        if shift:
            for booking in heap:
                booking[0] += shift
        heapify(heap)
        self.bookings = heap
        self._blanks = 0
