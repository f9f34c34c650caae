"""What `stream` and `stream_async` share: an item's way from being read to being yielded.

    add -> (set aside) -> the queue runs it -> (the journal keeps it) -> take

A stream ends in three steps, and may begin at any of them. `stop_reading` lets all that was read run.
`stop_starting` lets only what is running finish. `close` aborts everything.
"""

import logging
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from .._engine.task import Latch, Task
from .._scheduling import controls
from .._scheduling.job import EMPTY_CONTEXT, NO_KEYWORDS, Attempt, Job
from .._scheduling.states import NEW, RAISED, RETURNED
from .._scheduling.terms import Group, Terms
from .._support.log import logger, name_of
from .._values.errors import GaveUp
from .._values.kept_calls import KEPT_CALLS
from .._values.stats import describe_spending
from .journal.journal import Entry, StreamJournal
from .read_ahead import MOST_UNYIELDED, ReadAhead
from .settings import StreamSettings
from .tally import Tally, has_run

Item = TypeVar("Item")
T = TypeVar("T")

# A task's arguments. Each is a tuple of its own, so it tells equal items apart.
Args: TypeAlias = tuple[Any]

_STOPPED = "its stream was stopped"
_CLOSED = "its stream was closed"


class StreamTask(Task[T]):
    """Tells its stream at the moment that it is settled. That is cheaper than a callback, and never lost."""

    __slots__ = ("_on_settled",)
    _on_settled: Callable[[Task[T]], None] | None

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> Callable[[], object] | None:
        callbacks = Task._settle(self, status, value, is_logged)
        if (on_settled := self._on_settled) is not None:
            on_settled(self)
            self._on_settled = None
        return callbacks


class _ReusedTask(Task[T]):
    __slots__ = ()
    reused = True


class Buffer(Generic[Item, T]):
    """The items that a stream has read and not yet yielded."""

    def __init__(self, settings: StreamSettings, wake: Callable[[], None]) -> None:
        engine = settings.engine
        options = settings.options
        self.engine = engine
        self.journal = settings.journal
        self.is_reading = True
        self.is_closed = False
        self.error: BaseException | None = None  # What stopped the stream. It is raised last.
        self.wake = wake
        self._group = group = Group(
            self._store if self.journal else None, wake, self._can_read_on, lambda: self.is_reading
        )
        self._options = options.with_fixed(group=group)
        self._fn = settings.fn
        self._is_on_loop = settings.is_on_loop
        self._is_ordered = settings.is_ordered
        self._shares_options = options.are_the_same_for_all
        self._progress = settings.progress
        self._tally = Tally(settings.total)
        self._read_ahead: ReadAhead[Job] = ReadAhead(
            engine.scheduler, group, options, settings.buffersize, settings.is_ordered
        )
        self._tasks: dict[Task[T], Args] = {}
        self._in_turn: deque[Task[T]] = deque()  # All the tasks if ordered; else those that are done.
        self._settled = self._taken = 0  # If ordered, the difference is how many are done.
        self._keys: dict[Task[T], Hashable] = {}  # Only if items are set aside.
        self._entries: dict[int, Entry] = {}  # By the `id` of the arguments. Only with a journal.
        self._blocked: Latch | None = None  # Of the latest job, if the queue has a `max_size`.
        self._journal_failure: Exception | None = None
        self._reused = 0  # Of the tasks, those that came from the journal.
        self._misses: int | None = None  # In a row, once it reads on only for the stored results.
        if self.journal is not None:
            group.on_no_result = partial(_note_no_result, self.journal)
            self.journal.on_failure = self._journal_failed
            self.journal.on_takeover = self._give_journal_away

    # Reading

    def room(self) -> int:
        """How many items to read now."""
        if not self.is_reading or self.engine.lock.is_inherited:
            return 0
        room = self._room_in_queue()
        ahead = self._read_ahead
        return min(room, MOST_UNYIELDED - len(self._tasks) - ahead.aside_count) if ahead.sets_aside else room

    def add(self, item: Item, loop: object, entry: Entry | None = None) -> None:
        """Raises what ends the reading, such as `QueueClosed`."""
        args = (item,)
        if self._misses is not None and not self._is_stored(entry):
            return
        self._tally.read += 1
        self._group.size += 1
        if entry is not None and entry.row is not None:
            assert self.journal is not None
            self._add_settled(args, RETURNED, self.journal.load(entry.row))
            self._tally.reused += 1
            self._reused += 1
        else:
            self._run(args, loop, entry)

    def note_pause(self) -> None:
        """The items have stopped coming for now."""

    def note_full(self) -> None:
        """There is no room for more items."""

    def _terms_of(self, args: Args, loop: object) -> Terms | None:
        """If the item's own options are bad, it is given that error, and has no terms."""
        options = self._options
        if self._shares_options and not self.engine.settings.checks_every_task:
            return options.fixed
        try:
            return options.for_task(self.engine, args, {})
        except Exception as error:
            if not options.computed:
                raise  # It would be the same for every item.
            self._add_settled(
                args, RAISED, error, Job(self._fn, args, {}, EMPTY_CONTEXT, options.fixed, loop)
            )
            return None

    def _run(self, args: Args, loop: object, entry: Entry | None) -> None:
        terms = self._terms_of(args, loop)
        if terms is None:
            return
        context = copy_context()
        if entry is not None:
            self._entries[id(args)] = entry
            if entry.calls is not None or KEPT_CALLS in context:
                context.run(KEPT_CALLS.set, entry.calls)
        job = Job(self._fn, args, NO_KEYWORDS, context or EMPTY_CONTEXT, terms, loop)
        if not (self._read_ahead.sets_aside and self._read_ahead.set_aside(terms.key, job)):
            self._give_to_queue(job)

    def _is_stored(self, entry: Entry | None) -> bool:
        """The queue has given up, so only stored results are worth reading on for."""
        assert self.journal is not None and entry is not None and self._misses is not None
        self._misses = 0 if entry.row is not None else self._misses + 1
        if not self.journal.unmatched or self._misses >= MOST_UNYIELDED:
            self.is_reading = False
        return entry.row is not None

    def refill(self) -> None:
        """Give the queue the items that were set aside, as far as their keys have caught up."""
        ahead = self._read_ahead
        try:
            while ahead.due_keys and self._group.stop_reason is None and self._room_in_queue() > 0:
                if (job := ahead.take_due()) is not None:
                    self._give_to_queue(job)
        except Exception as error:
            self.stop_reading(error)
            ahead.clear()

    def _room_in_queue(self) -> int:
        is_held_up = self._is_ordered and not self.is_next_done()
        early = max(0, self._settled - self._taken) if is_held_up else 0
        # Stored results that wait for their turn must not keep out the few items that are left to run.
        reused = min(self._reused, MOST_UNYIELDED) if is_held_up else 0
        room = self._read_ahead.room(len(self._tasks), max(0, early - reused), reused)
        if self.engine.settings.max_size is None:
            return room
        return min(room, self._blocked is None or self._blocked.done())

    def _give_to_queue(self, job: Job) -> None:
        engine = self.engine
        blocked = None
        task: StreamTask[T] = StreamTask(engine, job)
        task._on_settled = self._task_settled
        if engine.settings.max_size is not None:
            blocked = Latch(engine, [job])
            blocked.add_done_callback(self._room_found)
        try:
            self._tasks[task] = job.args
            if self._is_ordered:
                self._in_turn.append(task)
            elif self._read_ahead.sets_aside:
                self._keys[task] = job.terms.key
            engine.add(job, self._is_on_loop, True, blocked, task)
        except BaseException as error:
            if isinstance(error, Exception) or job.state is NEW:  # After Ctrl-C, it may have begun to run.
                self._tasks.pop(task, None)
            raise
        self._blocked = blocked

    def _add_settled(self, args: Args, status: int, value: object, job: Job | None = None) -> None:
        task: Task[T] = (_ReusedTask if status == RETURNED else Task)(self.engine, job)
        task._settle(status, value)
        self._in_turn.append(task)
        self._tasks[task] = args
        self._taken -= 1  # Only the queue's lock guards `_settled`.
        if self._progress is not None:
            self.engine.lock.read(self._progress.count, "reused" if status == RETURNED else "failed")
        self.wake()

    # What the queue calls, on any thread

    def _can_read_on(self) -> bool:
        return self.room() > 0

    def _room_found(self, _: object) -> None:
        self.wake()

    def _store(self, args: tuple[Any, ...], value: object) -> Future[None] | None:
        entry = self._entries.get(id(args))
        return self.journal.save(entry, value) if self.journal and entry else None

    def _journal_failed(self, error: Exception) -> None:
        if self._journal_failure is None:
            self._journal_failure = error
            self.stop_starting(error)

    def _task_settled(self, task: Task[T]) -> None:
        """Under the queue's lock."""
        self._stop_if_given_up(task)
        if self._progress is not None and not was_stopped(task):
            self._progress.count("succeeded" if task._status == RETURNED else "failed")
        if self._is_ordered:
            self._settled += 1
        else:
            self._in_turn.append(task)
        self.wake()

    def _stop_if_given_up(self, task: Task[Any]) -> None:
        group = self._group
        if self.error is not None or not (task._status == RAISED or group.has_hidden_failure):
            return
        has_untried = group.has_hidden_failure or self.is_reading or not has_run(task)
        error = self.engine.scheduler.reason_to_stop(self.engine.settings.clock.now(), group, has_untried)
        if error is None:
            return
        if self.journal is not None and self.journal.unmatched and self.is_reading:
            self.error = error
            self._misses = 0
        else:
            self.stop_reading(error)

    def _give_journal_away(self) -> None:
        assert self.journal is not None
        error = RuntimeError(
            f"this stream was closed, as a newer one took over its journal {self.journal.path!r}: "
            "read that one, or give each stream its own journal"
        )
        self.close(is_deliberate=True, then_raise=error)

    # Yielding

    def take(self) -> tuple[Item, Task[T]] | None:
        """The next item and its task, if that is done."""
        in_turn = self._in_turn
        while in_turn:
            task = in_turn[0]
            args = self._tasks.get(task)
            is_yielded = True
            is_unrun = False
            if args is not None and task._status != RETURNED:
                if not task.done():
                    return None
                is_yielded = not was_stopped(task)
                is_unrun = not has_run(task)
            if self._entries:
                self._entries.pop(id(args), None)
            if self._keys and task in self._keys:
                self._read_ahead.note_yielded(self._keys.pop(task))
            # Ctrl-C lands at calls, so from here on there is none, and a result is never lost halfway.
            del in_turn[0]
            self._taken += 1
            if args is not None:
                del self._tasks[task]
                self._reused -= task.reused
                if is_yielded:
                    self._tally.yielded += 1
                    if is_unrun:
                        self._tally.yielded_unrun += 1
                    return args[0], task
        return None

    def is_next_done(self) -> bool:
        return bool(self._in_turn) and self._in_turn[0].done()

    def can_go_on(self) -> bool:
        return self.is_next_done() or self.room() > 0

    def is_over(self) -> bool:
        """Ask it after `refill`, which leaves nothing aside unless the queue has a task."""
        return not self.is_reading and not self._tasks

    def awaited(self) -> list[Job | None]:
        """The jobs of which any one would give a result. Another thread may be asking."""
        tasks = list(self._tasks)
        return [task._job for task in (tasks[:1] if self._is_ordered else tasks)]

    def _jobs(self) -> list[Job]:
        return [job for task in list(self._tasks) if (job := task._job)]

    def _running(self) -> list[Task[Any]]:
        return [task for task in list(self._tasks) if task.running()]

    # Ending

    def note_end_of_items(self) -> None:
        self._tally.is_all_read = self._misses is None
        self.is_reading = False
        if self._progress is not None:
            self._progress.total = self._tally.read

    def stop_reading(self, error: BaseException) -> None:
        if isinstance(error, StopIteration | StopAsyncIteration):  # It would pass for the end of the items.
            advice = "look for a bare next() in the functions that the stream was given"
            cause = error
            error = RuntimeError(f"adding an item raised {type(error).__name__}: {advice}")
            error.__cause__ = cause
        if self.error is None:
            self.error = error
        self.is_reading = False

    def stop_starting(self, error: BaseException) -> None:
        if not isinstance(self.error, KeyboardInterrupt):
            self.error = error
        self.is_reading = False
        self.engine.lock.run(controls.stop_stream, self.engine.scheduler, self._group, _STOPPED)

    def stop_for_ctrl_c(self, interrupt: KeyboardInterrupt) -> None:
        self._group.lets_started_finish = True
        self.stop_starting(interrupt)
        self.engine.waits.note_ctrl_c()
        if running := len(self._running()):
            message = "%r: Ctrl-C: waiting for %d running task(s); press it again to stop at once"
            logger.warning(message, self.engine.name, running)

    def finish(self) -> None:
        """Everything has been yielded. Raises what stopped the stream, if anything did."""
        error = self.error
        if error is self._journal_failure:
            self._journal_failure = None
        self.close(error)
        if error is not None:
            raise error

    def close(
        self,
        cause: BaseException | None = None,
        *,
        is_deliberate: bool = False,
        then_raise: Exception | None = None,
    ) -> None:
        if self.is_closed:
            return
        engine = self.engine
        group = self._group
        tasks = list(self._tasks)
        cause = cause or self.error
        self.error = then_raise  # First, or a consumer on another thread could take this for the end.
        self.is_reading = False
        self.is_closed = True
        group.stop_reason = _CLOSED
        is_early = isinstance(cause, GaveUp) or not self._tally.is_complete()
        account = self._tally.describe(tasks) if is_early else None
        if not engine.lock.is_inherited and (jobs := self._jobs()):
            engine.lock.run(controls.cancel_all, engine.scheduler, jobs, _CLOSED)
        self._forget_all()
        may_look = not (engine.lock.is_inherited or engine.lock.is_held_here())
        if self.journal is not None:
            self.journal.close(may_look=may_look, was_idle=then_raise is not None)
        if self._progress is not None:
            self._progress.close()
        if account is not None and not engine.lock.is_inherited:
            why = "Ctrl-C" if isinstance(cause, KeyboardInterrupt) else type(cause).__name__
            logger.log(
                logging.INFO if is_deliberate and cause is None else logging.WARNING,
                "%r: the stream of %s ended early%s: %s",
                *(engine.name, name_of(self._fn), "" if cause is None else f" ({why})", account),
            )
        if may_look and (spending := describe_spending(engine.stats().spent)):
            logger.info(
                "%r: the stream of %s has ended; spent so far: %s", engine.name, name_of(self._fn), spending
            )
        if self._journal_failure is not None:  # The consumer has left, or hears of something else.
            logger.error("%r: %s", engine.name, self._journal_failure)
        self.wake()

    def _forget_all(self) -> None:
        self._tasks = {}
        self._keys = {}
        self._entries = {}
        self._in_turn.clear()
        self._read_ahead.clear()
        self._group.store = None
        self._group.can_read_on = self._group.has_unread = bool


def was_stopped(task: Task[Any]) -> bool:
    return task.cancel_reason is _STOPPED or task.cancel_reason is _CLOSED


def _note_no_result(journal: StreamJournal, attempt: Attempt, has_failed: bool) -> None:
    calls: Any = attempt.job.context.get(KEPT_CALLS)
    journal.note_no_result(calls, has_failed, is_thread=attempt.runner.loop is None)
