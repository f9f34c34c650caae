"""A waiting line: higher priority first, then the lower number.

A nested call stands where the task around it stood, so work that has begun goes before newer work.
"""

from collections import deque
from collections.abc import Iterator
from heapq import heapify, heappop, heappush
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

Rank: TypeAlias = tuple[float, int, int, int, int]  # Lower goes first.


class Ranked(Protocol):
    terms: Any  # Has the `priority` and the `seniority`.
    number: int
    line: Any
    grant: Any  # Of its latest start, with a `serial`.


T = TypeVar("T", bound=Ranked)


def rank_of(item: Ranked) -> Rank:
    terms = item.terms
    last_start = item.grant.serial if item.grant else 0  # Retries may share a number.
    return -terms.priority, terms.seniority or item.number, item.number, last_start, id(item)


def is_ahead(item: Ranked, other: Ranked) -> bool:
    """Two may share a number. Then neither is ahead, or each could wait for the other."""
    return rank_of(item)[:3] < rank_of(other)[:3]


class Line(Generic[T]):
    """A deque for ordinary arrivals, and a heap for those with a priority or an old place.

    An item is in the line while its `line` says so. Leaving from the middle leaves a gap. The gaps are
    swept once they outnumber the items, so any order of leaving takes linear time. They are also swept
    when such an item comes back, or it would stand in its old place as well.
    """

    __slots__ = ("_gaps", "_ordinary", "_ranked")

    def __init__(self) -> None:
        self._ordinary: deque[T] = deque()
        self._ranked: list[tuple[Rank, T]] = []
        self._gaps: set[T] = set()

    def push(self, item: T) -> None:
        if self._gaps and item in self._gaps:
            self._sweep()
        ordinary = self._ordinary
        terms = item.terms
        if terms.priority or terms.seniority or (ordinary and item.number < ordinary[-1].number):
            heappush(self._ranked, (rank_of(item), item))
        else:
            ordinary.append(item)
        item.line = self

    def head(self) -> T | None:
        ordinary = self._ordinary
        if ordinary and not self._ranked and (first := ordinary[0]).line is self:
            return first
        while ordinary and ordinary[0].line is not self:
            self._gaps.discard(ordinary.popleft())
        ranked = self._ranked
        while ranked:
            rank, best = ranked[0]
            if best.line is not self:
                self._gaps.discard(heappop(ranked)[1])
            elif ordinary and rank_of(ordinary[0]) < rank:
                break
            else:
                return best
        return ordinary[0] if ordinary else None

    def remove(self, item: T) -> None:
        """Call this once the item's `line` has changed. In that order, Ctrl-C cannot lose the item."""
        ordinary = self._ordinary
        if ordinary and ordinary[0] is item:
            ordinary.popleft()
        elif self._ranked and self._ranked[0][1] is item:
            heappop(self._ranked)
        else:
            self._gaps.add(item)
            if 2 * len(self._gaps) > len(ordinary) + len(self._ranked):
                self._sweep()

    def size(self) -> int:
        return len(self._ordinary) + len(self._ranked) - len(self._gaps)

    def __iter__(self) -> Iterator[T]:
        """Roughly from the front."""
        yield from (item for _, item in self._ranked if item.line is self)
        yield from (item for item in self._ordinary if item.line is self)

    def _sweep(self) -> None:
        self._ordinary = deque(item for item in self._ordinary if item.line is self)
        ranked = [row for row in self._ranked if row[1].line is self]
        heapify(ranked)
        self._ranked = ranked
        self._gaps.clear()
