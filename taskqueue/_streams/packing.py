"""Packing a stream's items into batches, and learning how large a batch may be."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from typing import Any

from .._engine.task import Task
from .._limits.interface import ONE_START, Cost
from .._scheduling.terms import Terms
from .journal.journal import Entry


@dataclass(slots=True)
class Member:
    """An item that has yet to get its outcome. `tries` counts the attempts of its batches."""

    item: Any
    task: Task[Any]
    entry: Entry | None
    terms: Terms
    ends_at: float  # Its deadline.
    tries: int = 0


@dataclass
class Split:
    """What the two halves of a batch that was rejected have in common."""

    successes: int = 0


@dataclass
class Batch:
    """Its members have one key and one priority.

    Attributes:
        place: If it is a part of a batch that was rejected: the place in line that this had.
        results: What its function has returned for each, or the error that makes that unusable.
    """

    members: list[Member] = field(default_factory=list)
    split: Split | None = None
    place: int = 0
    results: list[Any] | Exception | None = None

    def terms(self) -> Terms:
        terms = self.members[0].terms
        cost = terms.cost
        for member in () if cost is ONE_START else self.members[1:]:
            cost = sum_of(cost, member.terms.cost)
        return terms.changed(cost=cost, seniority=self.place)

    def read(self, value: Any) -> list[Any] | Exception:
        if self.results is None:
            try:
                self.results = _results_in(value, len(self.members))
            except Exception as error:
                self.results = error
        return self.results


def sum_of(first: Cost, second: Cost) -> Cost:
    """A cost in named units also has one plain start, and a batch is one start however many items it has."""
    total = {unit: first.get(unit, 0) + second.get(unit, 0) for unit in {*first, *second}}
    return total | ONE_START if len(total) > 1 else total  # type: ignore[operator]


def _results_in(value: Any, count: int) -> list[Any]:
    if value is None:
        return [None] * count
    rule = "with batch=, the function must return one result for each item, in order, or None"
    # A loop over an SDK's reply gives its fields, and one over a table its columns.
    is_series = (isinstance(value, Iterator) or hasattr(value, "__len__")) and not hasattr(value, "columns")
    if not is_series or isinstance(value, str | bytes | Mapping | Set):
        raise ValueError(f"{rule}, but it returned a {type(value).__name__}")
    results = list(value)
    if len(results) != count:
        raise ValueError(f"{rule}, but it returned {len(results)} for {count} items")
    return results


class Packer:
    """Attributes:
    size: The most items that a batch may have now.
    """

    def __init__(self, size: int, could_fit: Callable[[Cost, Any], bool]) -> None:
        """`could_fit` is given a cost and the limits of its key."""
        self.size = size
        self._could_fit = could_fit
        self._open: dict[Hashable, tuple[Batch, Cost]] = {}  # The oldest first.
        self._largest_success = 0
        self._is_too_large_known = False

    def add(self, member: Member) -> list[Batch]:
        """Gives the batches that are full now."""
        terms = member.terms
        kind = terms.key, terms.priority
        full = []
        batch, cost = self._open.get(kind) or (Batch(), terms.cost)
        if batch.members and terms.cost is not ONE_START:
            cost = sum_of(cost, terms.cost)
            if not self._could_fit(cost, terms.key_limits):
                full.append(self._open.pop(kind)[0])
                batch = Batch()
                cost = terms.cost
        batch.members.append(member)
        self._open[kind] = batch, cost
        if len(batch.members) >= self.size:
            full += self._cut_to_size(self._open.pop(kind)[0])
        return full

    def take_oldest(self) -> list[Batch]:
        """One that is not full, if there is any."""
        return self._cut_to_size(self._open.pop(next(iter(self._open)))[0]) if self._open else []

    def take_all(self) -> Iterator[Batch]:
        while self._open:
            yield from self.take_oldest()

    def note_success(self, batch: Batch) -> None:
        self._largest_success = max(self._largest_success, len(batch.members))
        if batch.split is not None:
            batch.split.successes += 1
            # If both halves pass, no item was bad, and so it was the size.
            self._is_too_large_known |= batch.split.successes == 2
        if self._is_too_large_known:
            self.size = self._largest_success

    def parts_of(self, batch: Batch, place: int) -> list[Batch]:
        """It was rejected. Its parts go before later batches, which can then be cut to the size found."""
        members = batch.members
        middle = len(members) // 2
        split = Split()
        halves = [Batch(members[:middle], split), Batch(members[middle:], split)]
        parts = self._cut_to_size(batch) if len(members) > self.size else halves
        return [replace(part, place=batch.place or place) for part in parts]

    def _cut_to_size(self, batch: Batch) -> list[Batch]:
        """The size may have shrunk since it was begun."""
        members = batch.members
        return [Batch(members[start : start + self.size]) for start in range(0, len(members), self.size)]
