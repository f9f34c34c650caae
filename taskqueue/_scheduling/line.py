"""The waiting line: higher priority first, then the lower ticket."""

from collections import deque
from heapq import heapify, heappop, heappush
from typing import Generic, Protocol, TypeVar


class Ranked(Protocol):
    priority: float
    ticket: int
    place: object


T = TypeVar("T", bound=Ranked)


def outranks(a: Ranked, b: Ranked) -> bool:
    return a.priority > b.priority or (a.priority == b.priority and a.ticket < b.ticket)


class Line(Generic[T]):
    """A deque for ordinary arrivals, and a heap for those with a priority or an old ticket.

    An item is in the line while its `place` is the line. Leaving from the middle only clears
    `place`; the gaps are swept once they outnumber the items, so any order of leaving is linear.
    """

    __slots__ = ("_gaps", "_ordinary", "_ranked")

    def __init__(self) -> None:
        self._ordinary: deque[T] = deque()
        self._ranked: list[tuple[float, int, T]] = []
        self._gaps = 0

    def push(self, item: T) -> None:
        ordinary = self._ordinary
        if item.priority or (ordinary and item.ticket < ordinary[-1].ticket):
            heappush(self._ranked, (-item.priority, item.ticket, item))
        else:
            ordinary.append(item)
        item.place = self

    def head(self) -> T | None:
        ordinary, ranked = self._ordinary, self._ranked
        while ordinary and ordinary[0].place is not self:
            ordinary.popleft()
            self._gaps -= 1
        while ranked:
            best = ranked[0][2]
            if best.place is self:
                return ordinary[0] if ordinary and outranks(ordinary[0], best) else best
            heappop(ranked)
            self._gaps -= 1
        return ordinary[0] if ordinary else None

    def remove(self, item: T) -> None:
        """To move an item, give it its new place first: then Ctrl-C cannot leave it with none."""
        if item.place is self:
            item.place = None
        if self._ordinary and self._ordinary[0] is item:
            self._ordinary.popleft()
        elif self._ranked and self._ranked[0][2] is item:
            heappop(self._ranked)
        else:
            self._gaps += 1
            if 2 * self._gaps > len(self._ordinary) + len(self._ranked):
                self._sweep()

    def members(self) -> list[T]:
        return [item for item in (*self._ordinary, *(row[2] for row in self._ranked)) if item.place is self]

    def _sweep(self) -> None:
        self._ordinary = deque(item for item in self._ordinary if item.place is self)
        ranked = [row for row in self._ranked if row[2].place is self]
        heapify(ranked)
        self._ranked = ranked
        self._gaps = 0
