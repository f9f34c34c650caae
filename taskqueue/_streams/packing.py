"""Packing a stream's items into batches, and learning how large a batch may be."""

from collections.abc import Awaitable, Callable, Hashable, Iterator, Mapping, Set
from dataclasses import dataclass
from functools import partial, reduce
from inspect import isawaitable
from typing import Any

from .._engine.settings import Settings
from .._engine.task import Task
from .._limits.interface import ONE_START, Cost
from .._limits.keys import KeyLimits
from .._scheduling.job import Job
from .._scheduling.terms import Terms
from .._support.inputs import Input
from .buffer import Work

_WRONG_RESULTS = (
    "with batch=, the function must return a list with one result for each item, in order, but it returned "
    "{}. If it has no such results, as when it only inserts rows, have it return None. Its work is not undone"
)


@dataclass(slots=True)
class Member(Work):
    """An item that runs in batches."""

    task: Task[Any]
    ends_at: float  # Its deadline.
    inputs: list[Input]  # The files and iterators in it, as they stood before its first batch.
    tries: int = 0  # The attempts of its batches.


@dataclass
class Batch:
    """Its members have one key and one priority."""

    members: list[Member]
    whole: "Batch | None" = None  # The batch that it is a part of, if that was rejected.
    job: Job | None = None  # Once the queue has it.
    results: list[Any] | Exception | None = None  # One for each member, or what is wrong with them.
    good_parts: int = 0  # If it was rejected: how many of its parts have succeeded.

    def terms(self) -> Terms:
        """Batches share their members' terms if they can, which lets the queue take its short cuts."""
        terms = self.members[0].terms
        if terms.cost is not ONE_START:
            terms = terms.changed(cost=reduce(_sum_of, (member.terms.cost for member in self.members)))
        if self.whole is not None and (rejected := self.whole.job) is not None:
            # A part goes before later batches, which can then be cut to the size that it finds.
            # A place below 0 was that of a probe, and would go before any priority.
            terms = terms.changed(seniority=abs(rejected.terms.seniority or rejected.number))
        return terms

    def inputs(self) -> list[Input]:
        return [it for member in self.members for it in member.inputs]

    def read(self, value: Any) -> list[Any] | Exception:
        """`value` is what the function has returned. The journal and the consumer get the same copy of it."""
        if self.results is None:
            try:
                self.results = _results_in(value, len(self.members))
            except Exception as error:
                self.results = error
        return self.results


def _sum_of(first: Cost, second: Cost) -> Cost:
    """A cost in named units also has one plain start, and a batch is one start however many items it has."""
    total = {unit: first.get(unit, 0) + second.get(unit, 0) for unit in {*first, *second}}
    return total | ONE_START if len(total) > 1 else total  # type: ignore[operator]


class Eager(partial[Any]):
    """A batch's function, which also reads any iterator that it returns. That may be what does the work."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        value = super().__call__(*args, **kwargs)
        return _read_when_ready(value) if isawaitable(value) else _read_if_lazy(value)


async def _read_when_ready(awaitable: Awaitable[object]) -> object:
    return _read_if_lazy(await awaitable)


def _read_if_lazy(value: object) -> object:
    try:
        return list(value) if isinstance(value, Iterator) else value
    except Exception as error:
        return error  # To raise it could repeat work that is done, as when a closed cursor is returned.


def _results_in(value: Any, count: int) -> list[Any] | Exception:
    if value is None:
        return [None] * count
    if isinstance(value, Exception):
        return value
    # A loop over an SDK's reply gives its fields, and one over a table its columns.
    is_series = hasattr(value, "__len__") and not hasattr(value, "columns")
    if not is_series or isinstance(value, str | bytes | Mapping | Set):
        return ValueError(_WRONG_RESULTS.format(f"an object of type {type(value).__name__}"))
    results = list(value)
    if len(results) != count:
        return ValueError(_WRONG_RESULTS.format(f"{len(results)} for {count} items"))
    return results


class Packer:
    """Fills a batch for each key and priority, and passes it to `send` when it is full or is flushed."""

    def __init__(self, size: int, settings: Settings, send: Callable[[Batch], None]) -> None:
        self.size = size  # The most items that a batch may have now.
        self.open: dict[Hashable, tuple[list[Member], Cost]] = {}  # The oldest first.
        self._settings = settings
        self._send = send
        self._largest_success = 0
        self._is_size_to_blame = False

    def add(self, member: Member) -> None:
        terms = member.terms
        kind = terms.key, terms.priority
        members, cost = self.open.get(kind) or ([], terms.cost)
        if members and terms.cost is not ONE_START:
            cost = _sum_of(cost, terms.cost)
            if not self._could_fit(cost, terms.key_limits):
                self._flush(kind)
                members = []
                cost = terms.cost
        members.append(member)
        self.open[kind] = members, cost
        if len(members) >= self.size:
            self._flush(kind)

    def _could_fit(self, cost: Cost, key_limits: KeyLimits | None) -> bool:
        try:
            self._settings.check_cost(cost, key_limits)
        except ValueError:
            return False
        return all(cost.get(unit, 0) <= limit for unit, limit in (self._settings.budget or {}).items())

    def flush_oldest(self) -> None:
        self._flush(next(iter(self.open), None))

    def flush_all(self) -> None:
        for kind in list(self.open):
            self._flush(kind)

    def _flush(self, kind: Hashable) -> None:
        members, _ = self.open.pop(kind, ([], None))  # Another thread may have closed the stream.
        self._cut(members, self.size)  # The size may have shrunk since the batch was begun.

    def split(self, batch: Batch) -> None:
        """Send a rejected batch again in halves, or in smaller parts if the size has shrunk below that."""
        half = (len(batch.members) + 1) // 2
        self._cut(batch.members, min(half, self.size), batch)

    def _cut(self, members: list[Member], size: int, whole: Batch | None = None) -> None:
        for start in range(0, len(members), size):
            self._send(Batch(members[start : start + size], whole))

    def note_success(self, batch: Batch) -> None:
        self._largest_success = max(self._largest_success, len(batch.members))
        if batch.whole is not None:
            batch.whole.good_parts += 1
            # If both halves pass, no item was bad, and so it was the size.
            self._is_size_to_blame |= batch.whole.good_parts == 2
        if self._is_size_to_blame:
            self.size = self._largest_success
