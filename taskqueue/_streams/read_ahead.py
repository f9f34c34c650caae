"""How far a stream reads ahead of its consumer.

Whatever a stream gives to the queue will run, however slow the consumer is, and its result must then be
kept. So by default it gives only a *window* of items: enough to fill the slots and to leave some waiting,
which is what makes an automatic limit grow.

An item that is held back, by its key or by a backoff, makes way for another. Once a key holds back enough
of them, its further items are *set aside*. Those cannot start, so they cost only their own memory.
"""

from collections import deque
from collections.abc import Hashable
from typing import Generic, TypeVar

from .._engine.options import Options
from .._scheduling.scheduler import Scheduler
from .._scheduling.terms import Group
from .._time.clock import NEVER

T = TypeVar("T")

MOST_UNYIELDED = 100_000
_WIDE = 1000  # The window where the slots are no guide.
_SPARE = 16  # So that a few slots do not idle whenever the consumer takes a moment.


class ReadAhead(Generic[T]):
    """Only the stream's consumer, or a reader on the consumer's loop, calls it."""

    def __init__(
        self, scheduler: Scheduler, group: Group, options: Options, buffersize: int | None, is_ordered: bool
    ) -> None:
        self.sets_aside = buffersize is None and not is_ordered and "key" in options.computed
        self.aside_count = 0
        self.due_keys: dict[Hashable, None] = {}  # Those that may take an item that was set aside.
        self._aside: dict[Hashable, deque[T]] = {}
        self._gate = scheduler.gate
        self._keys = scheduler.keys
        self._group = group
        self._buffersize = buffersize
        self._is_ordered = is_ordered
        self._has_one_key = "key" not in options.computed
        self._key = options.fixed.key
        self._least_window = _WIDE if "priority" in options.computed else 0  # A priority needs a choice.

    def room(self, given: int, early: int, reused: int) -> int:
        """How many more items the queue may be given.

        Args:
            given: The items that it was given, and that have not been yielded.
            early: Those of them that are done, but wait for their turn behind one that is not.
            reused: More of that kind, which came from the journal.
        """
        if self._buffersize is not None:
            return self._buffersize - given
        window = self._window() + self._group.look_ahead
        held_back = self._group.held_back
        if held_back and self._has_one_key:
            held_back = min(held_back, self._most_held_back(self._key))
        if self._is_ordered:
            return min(window + held_back + early, max(window, _WIDE)) + reused - given
        return window + held_back - given

    def set_aside(self, key: Hashable, item: T) -> bool:
        """Keeps the item, and returns true, if its key has enough that wait."""
        if key not in self._aside:
            if not self._is_full(key):
                return False
            self._aside[key] = deque()
        self._aside[key].append(item)
        self.aside_count += 1
        return True

    def note_yielded(self, key: Hashable) -> None:
        if key in self._aside:
            self.due_keys[key] = None

    def take_due(self) -> T | None:
        """A key that is full has an item in the queue, and is due again when that one is yielded."""
        while self.due_keys:
            key = next(iter(self.due_keys))
            if self._is_full(key):
                del self.due_keys[key]
                continue
            item = self._aside[key].popleft()
            self.aside_count -= 1
            if not self._aside[key]:
                del self._aside[key], self.due_keys[key]
            return item
        return None

    def clear(self) -> None:
        self._aside = {}
        self.due_keys = {}
        self.aside_count = 0

    def _window(self) -> int:
        slots = self._gate.slots
        window = _WIDE if slots == NEVER else 2 * int(slots) + _SPARE
        return window if window > self._least_window else self._least_window

    def _is_full(self, key: Hashable) -> bool:
        held_back = self._group.held_back_by_key.get(key, 0)
        return held_back > 0 and held_back >= self._most_held_back(key)

    def _most_held_back(self, key: Hashable) -> int:
        gate = self._keys.gates.get(key)
        if gate is None or not any(waitlist.heap for waitlist in gate.waitlists()):
            return _WIDE  # They only back off, and the key's next item could start at once.
        return int(max(self._least_window, min(self._window(), 2 * gate.slots))) + self._group.look_ahead
