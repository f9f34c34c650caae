"""The buffer of a stream that has a job for each item, and how far it reads ahead of its consumer.

Whatever a stream gives to the queue will run, however slow the consumer is, and its result must then be
kept. So by default it gives only a *window* of items: enough to fill the slots and to leave some waiting,
which is what makes an automatic limit grow.

An item that is held back, by its key or by a backoff, makes way for another. Once a key holds back enough
of them, its further items are *set aside*. Those cannot start, so they cost only their own memory.
"""

from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

from .._engine.task import Latch, Task
from .._scheduling.job import Job
from .._scheduling.states import NEW, RAISED
from .._scheduling.terms import Terms
from .._time.clock import NEVER
from .buffer import MOST_UNYIELDED, Buffer, StreamTask, Work
from .journal.journal import Entry, StreamJournal
from .settings import StreamSettings

_WIDE = 1000  # The window where the slots are no guide.
_SPARE = 16  # So that a few slots do not idle whenever the consumer takes a moment.


class ItemBuffer(Buffer):
    def __init__(self, settings: StreamSettings, wake: Callable[[], None]) -> None:
        super().__init__(settings, wake)
        computed = settings.options.computed
        self._least_window = _WIDE if "priority" in computed else 0  # A priority needs a choice.
        self._sets_aside = "key" in computed and settings.buffersize is None and not settings.is_ordered
        self._aside: dict[Hashable, deque[tuple[Work, Job]]] = {}
        self._due_keys: dict[Hashable, None] = {}  # Those that may take an item that was set aside.
        self._blocked: Latch | None = None  # The latest job's wait for room, if the queue has a `max_size`.

    # How far to read

    def room(self) -> int:
        if not self.is_reading or self.engine.lock.is_inherited:
            return 0
        room = self._room_in_queue()
        if self._sets_aside:  # Items that are set aside take no room in the queue, so they need a bound too.
            return min(room, MOST_UNYIELDED - (self._tally.read - self._tally.yielded))
        return room

    def _room_in_queue(self) -> int:
        room = (self.settings.buffersize or self._most_unyielded()) - len(self._unyielded)
        if self.engine.settings.max_size is None:
            return room
        return min(room, self._blocked is None or self._blocked.done())

    def _most_unyielded(self) -> int:
        window = self._window() + self._group.look_ahead
        held_back = self._group.held_back
        if held_back and "key" not in self._options.computed:
            held_back = min(held_back, self._most_held_back(self._options.fixed.key))
        if not self.settings.is_ordered:
            return window + held_back
        # Results that wait for their turn behind a slow item make way too. Stored ones do so far beyond the
        # usual bound, or they would keep out the few items that are left to run.
        most = max(window, _WIDE)
        if self.is_next_done():
            return min(window + held_back, most)
        reused = min(self._reused, MOST_UNYIELDED)
        early = self._tally.done - self._tally.yielded - reused
        return min(window + held_back + early, most) + reused

    def _window(self) -> int:
        slots = self.engine.scheduler.gate.slots
        window = _WIDE if slots == NEVER else 2 * int(slots) + _SPARE
        return max(window, self._least_window)

    def _most_held_back(self, key: Hashable) -> int:
        gate = self.engine.scheduler.keys.gates.get(key)
        if gate is None or not any(waitlist.heap for waitlist in gate.waitlists()):
            return _WIDE  # They only back off, and the key's next item could start at once.
        return int(max(self._least_window, min(self._window(), 2 * gate.slots))) + self._group.look_ahead

    def _is_full(self, key: Hashable) -> bool:
        held_back = self._group.held_back_by_key.get(key, 0)
        return held_back > 0 and held_back >= self._most_held_back(key)

    # From an item to a job

    def _run(self, item: object, terms: Terms, entry: Entry | None) -> None:
        work = Work(item, terms, entry)
        job = self._job_for(self.settings.fn, item, terms, entry.calls if entry else None)
        if self._sets_aside and (terms.key in self._aside or self._is_full(terms.key)):
            self._aside.setdefault(terms.key, deque()).append((work, job))
        else:
            self._give_to_queue(work, job)

    def refill(self) -> None:
        """Give the queue the items that were set aside, as far as their keys have caught up."""
        if self._aside and self._last_key in self._aside:
            self._due_keys[self._last_key] = None
        try:
            while self._due_keys and self._group.stop_reason is None and self._room_in_queue() > 0:
                key = next(iter(self._due_keys))
                # A key that is full has an item in the queue, and is due again when that one is yielded.
                if not (aside := self._aside.get(key)) or self._is_full(key):
                    del self._due_keys[key]
                    continue
                if len(aside) == 1:
                    del self._aside[key]
                self._give_to_queue(*aside.popleft())
        except Exception as error:
            self.stop_reading(error)
            self._aside = {}

    def _give_to_queue(self, work: Work, job: Job) -> None:
        task = StreamTask(self.engine, job)
        task._on_settled = self._task_settled
        if self.engine.settings.max_size is not None:
            self._blocked = Latch(self.engine, [job])
            self._blocked.add_done_callback(lambda _: self.wake())
        try:
            self._unyielded[task] = work
            if self.settings.is_ordered:
                self._in_turn.append(task)
            self.engine.add(job, self.settings.is_on_loop, True, self._blocked, task)
        except BaseException as error:
            if isinstance(error, Exception) or job.state is NEW:  # After Ctrl-C, it may have begun to run.
                self._unyielded.pop(task, None)
            raise

    # What the queue calls, on any thread

    def _store(self, journal: StreamJournal, job: Job, value: object) -> Future[None] | None:
        work = self._unyielded.get(job.task)
        return journal.save(work.entry, value) if work and work.entry else None

    def _task_settled(self, task: Task[Any]) -> None:
        """Under the queue's lock."""
        if task._status == RAISED or self._group.has_hidden_failure:
            self._stop_if_given_up(task)
        self._tally.count(task)
        if not self.settings.is_ordered:
            self._in_turn.append(task)
        self.wake()

    # Yielding and ending

    def awaited(self) -> list[Job | None]:
        tasks = self._tasks_in_queue()
        return [task._job for task in (tasks[:1] if self.settings.is_ordered else tasks)]

    def _forget_all(self) -> None:
        super()._forget_all()
        self._aside = {}
