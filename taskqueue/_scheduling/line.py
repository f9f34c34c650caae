"""A waiting line: higher priority first, then the lower ticket."""

from collections import deque
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Any, Generic, Protocol, TypeVar


class Ranked(Protocol):
    options: Any  # Has the `priority`.
    ticket: int
    line: Any


T = TypeVar("T", bound=Ranked)


def outranks(a: Ranked, b: Ranked) -> bool:
    return (-a.options.priority, a.ticket) < (-b.options.priority, b.ticket)


class Line(Generic[T]):
    """A deque for ordinary arrivals, and a heap for those with a priority or an old ticket.

    An item is in the line while its `line` says so. Leaving from the middle leaves a gap. The gaps are
    swept once they outnumber the items, so any order of leaving takes linear time.
    """

    __slots__ = ("_gaps", "_ordinary", "_ranked")

    def __init__(self) -> None:
        self._ordinary: deque[T] = deque()
        self._ranked: list[tuple[float, int, T]] = []
        self._gaps = 0

    def push(self, item: T) -> None:
        ordinary, priority = self._ordinary, item.options.priority
        if priority or (ordinary and item.ticket < ordinary[-1].ticket):
            heappush(self._ranked, (-priority, item.ticket, item))
        else:
            ordinary.append(item)
        item.line = self

    def head(self) -> T | None:
        ordinary, ranked = self._ordinary, self._ranked
        while (first := ordinary[0] if ordinary else None) is not None and first.line is not self:
            ordinary.popleft()
            self._gaps -= 1
        while ranked:
            best = ranked[0][2]
            if best.line is self:
                return first if first is not None and outranks(first, best) else best
            heappop(ranked)
            self._gaps -= 1
        return first

    def remove(self, item: T) -> None:
        """Call this once the item's `line` has changed. In that order, Ctrl-C cannot lose the item."""
        if (ordinary := self._ordinary) and ordinary[0] is item:
            ordinary.popleft()
        elif self._ranked and self._ranked[0][2] is item:
            heappop(self._ranked)
        else:
            self._gaps += 1
            if 2 * self._gaps > len(self._ordinary) + len(self._ranked):
                self._sweep()

    def size(self) -> int:
        return len(self._ordinary) + len(self._ranked) - self._gaps

    def __iter__(self) -> Iterator[T]:
        """Roughly from the front. An item that has left and come back may appear twice."""
        yield from (item for _, _, item in self._ranked if item.line is self)
        yield from (item for item in self._ordinary if item.line is self)

    def _sweep(self) -> None:
        self._ordinary = deque(item for item in self._ordinary if item.line is self)
        ranked = [row for row in self._ranked if row[2].line is self]
        heapify(ranked)
        self._ranked = ranked
        self._gaps = 0
