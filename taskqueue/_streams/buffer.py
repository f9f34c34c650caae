"""What all streams share: an item's way from being read to being yielded.

    add -> the queue runs it -> (the journal keeps it) -> take

How items become jobs of the queue, and how far ahead they are read, is left to a subclass. The one in
`read_ahead.py` makes a job for each item, and the one in `batches.py` a job for many.

A stream ends in three steps, and may begin at any of them. `stop_reading` lets all that was read run.
`stop_starting` lets only what is running finish. `close` aborts everything.
"""

import logging
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from .._engine.task import Task
from .._scheduling import controls
from .._scheduling.job import EMPTY_CONTEXT, NO_KEYWORDS, Job
from .._scheduling.states import RAISED, RETURNED, UNSETTLED
from .._scheduling.terms import Group, Terms
from .._support.log import logger, name_of
from .._values.errors import GaveUp
from .._values.kept_calls import KEPT_CALLS, KeptCalls
from .._values.stats import describe_spending
from .journal.journal import Entry, StreamJournal
from .journal.writer import LONGEST_WAIT_FOR_REPLIES
from .settings import StreamSettings
from .tally import CLOSED, STOPPED, Tally, has_run, was_stopped

MOST_UNYIELDED = 100_000
_WAIT_TO_STORE = 5.0  # Seconds that any running task gets when its loop is left.


@dataclass(slots=True)
class Work:
    """An item that has been read, with its options and its entry in any journal."""

    item: Any
    terms: Terms
    entry: Entry | None


class StreamTask(Task[Any]):
    """Tells its stream at the moment that it is settled. That is cheaper than a callback, and never lost."""

    __slots__ = ("_on_settled",)
    _on_settled: Callable[[Task[Any]], None] | None

    def _settle(self, status: int, value: Any, is_logged: bool = False) -> Callable[[], object] | None:
        callbacks = Task._settle(self, status, value, is_logged)
        if (on_settled := self._on_settled) is not None:
            on_settled(self)
            self._on_settled = None
        return callbacks

    def _is_awaited(self) -> bool:
        return True


class _ReusedTask(Task[Any]):
    __slots__ = ()
    reused = True


class Buffer(ABC):
    """The items that a stream has read and not yet yielded.

    Only the consumer, or a reader on the consumer's loop, adds and takes. Any thread may close it.
    """

    def __init__(self, settings: StreamSettings, wake: Callable[[], None]) -> None:
        self.settings = settings
        self.engine = settings.engine
        self.journal = settings.journal
        self.wake = wake
        self.loop: object = None  # That of an asynchronous stream, on which its coroutines run.
        self.is_awaited = False  # The consumer has asked for a result, and has not got it yet.
        self.is_reading = True
        self.is_closed = False
        self.error: BaseException | None = None  # What stopped the stream. It is raised last.
        self._group = Group(settings.fn, wake, lambda: self.room() > 0, lambda: self.is_reading)
        self._options = settings.options.with_fixed(group=self._group)
        self._shares_terms = settings.options.are_the_same_for_all
        self._tally = Tally(settings.total)
        self._unyielded: dict[Any, Work] = {}  # By their tasks.
        self._in_turn: deque[Task[Any]] = deque()  # All of those if ordered, and else the ones that are done.
        self._reused = 0  # How many of those came from the journal.
        self._last_key: Hashable = None  # That of the item that was taken last.
        self._misses: int | None = None  # In a row, once it reads on only for the stored results.
        self._journal_failure: BaseException | None = None
        if settings.progress is not None:
            settings.progress.start(self._tally)
        if self.journal is not None:
            self._group.store = partial(self._store, self.journal)
            self._group.on_no_result = self.journal.note_no_result
            self.journal.on_failure = self._journal_failed
            self.journal.on_takeover = partial(self._give_journal_away, self.journal.path)

    # What a subclass decides

    @abstractmethod
    def room(self) -> int:
        """How many items to read now."""

    @abstractmethod
    def refill(self) -> None:
        """Do what had to wait for the consumer's thread. It comes before each `take`."""

    @abstractmethod
    def awaited(self) -> list[Job | None]:
        """The jobs of which any one would give a result. Another thread may be asking."""

    @abstractmethod
    def _run(self, item: object, terms: Terms, entry: Entry | None) -> None:
        """See that the item gets a task in `_unyielded`, and that the queue runs it."""

    @abstractmethod
    def _store(self, journal: StreamJournal, job: Job, value: object) -> Future[None] | None:
        """Have the journal keep what a job has returned. The queue calls this, on any thread."""

    def _tasks_in_queue(self) -> list[Task[Any]]:
        """The tasks of the stream's jobs. Another thread may be asking."""
        return list(self._unyielded)

    def _batched(self) -> list[Task[Any]]:
        """For each item that is in a batch of the queue's, that batch's task."""
        return []

    def note_pause(self) -> None:
        """The items have stopped coming for now."""

    def note_full(self) -> None:
        """There is no room for more items."""

    # Reading

    def add(self, item: object, entry: Entry | None) -> None:
        """Raises what ends the reading, such as `QueueClosed`."""
        if self._misses is not None and not self._is_stored(entry):
            return
        self._tally.read += 1
        options = self._options
        if entry is not None and entry.row is not None:
            assert self.journal is not None
            self._add_settled(
                item, _ReusedTask(self.engine), RETURNED, self.journal.results.decode(entry.row)
            )
            if self._tally.reused == 1:
                self.journal.log_reuse()
        elif self._shares_terms and not self.engine.settings.checks_every_task:
            self._run(item, options.fixed, entry)
        else:
            try:
                terms = options.for_task(self.engine, (item,), {})
            except Exception as error:
                if not options.computed:
                    raise  # It would be the same for every item.
                self._add_settled(item, Task(self.engine, self._stand_in(options.fixed)), RAISED, error)
            else:
                self._run(item, terms, entry)

    def _is_stored(self, entry: Entry | None) -> bool:
        """The queue has given up, so only stored results are worth reading on for."""
        assert self.journal is not None and entry is not None and self._misses is not None
        self._misses = 0 if entry.row is not None else self._misses + 1
        if not self.journal.unmatched or self._misses >= MOST_UNYIELDED:
            self.is_reading = False
        return entry.row is not None

    def _add_settled(self, item: object, task: Task[Any], status: int, value: object) -> None:
        task._settle(status, value)
        self._in_turn.append(task)
        self._unyielded[task] = Work(item, self._options.fixed, None)
        self._reused += task.reused
        self.engine.lock.read(self._tally.count, task)
        self.wake()

    def _job_for(
        self, fn: Callable[[Any], Any], argument: object, terms: Terms, calls: KeptCalls | None
    ) -> Job:
        context = copy_context()
        # With no journal, a stream inside a task keeps its calls where that task does.
        if self.journal is not None:
            context.run(KEPT_CALLS.set, calls)
        return Job(fn, (argument,), NO_KEYWORDS, context or EMPTY_CONTEXT, terms, self.loop)

    def _stand_in(self, terms: Terms) -> Job:
        """A job that never runs. It gives an item's terms and the function's name to what expects a job."""
        return Job(self.settings.fn, (), NO_KEYWORDS, EMPTY_CONTEXT, terms, None)

    # Yielding

    def take(self) -> tuple[Any, Task[Any]] | None:
        """The next item and its task, if that is done."""
        if self.journal is not None:
            self.journal.note_alterations()
        in_turn = self._in_turn  # `close` may replace these two meanwhile.
        unyielded = self._unyielded
        while in_turn:
            task = in_turn[0]
            work = unyielded.get(task)
            if work is None:  # The queue has refused it, or Ctrl-C came as it was added.
                del in_turn[0]
                continue
            if task._status == UNSETTLED:
                break
            is_yielded = task._status == RETURNED or not was_stopped(task)
            # Ctrl-C lands at calls, so from here on there is none, and a result is never lost halfway.
            del in_turn[0]
            del unyielded[task]
            self._reused -= task.reused
            self._last_key = work.terms.key
            if is_yielded:
                self._tally.yielded += 1
                return work.item, task
        return None

    def is_next_done(self) -> bool:
        in_turn = self._in_turn
        return bool(in_turn) and in_turn[0].done()

    def can_go_on(self) -> bool:
        return self.is_next_done() or self.room() > 0

    def is_over(self) -> bool:
        """Ask it after `refill`, which leaves nothing aside unless the queue has a task."""
        return not self.is_reading and not self._unyielded

    # Ending

    def note_end_of_items(self) -> None:
        if self._misses is None:  # Otherwise some items were passed over, and not counted.
            self._tally.total = self._tally.read
        self.is_reading = False

    def _stop_if_given_up(self, task: Task[Any]) -> None:
        """Under the queue's lock. A job has failed, openly or not, and all further ones may be bound to."""
        if self.error is not None:
            return
        has_untried = self._group.has_hidden_failure or self.is_reading or not has_run(task)
        now = self.engine.settings.clock.now()
        if (error := self.engine.scheduler.reason_to_stop(now, self._group, has_untried)) is None:
            return
        if self.journal is not None and self.journal.unmatched and self.is_reading:
            self.error = error
            self._misses = 0
        else:
            self.stop_reading(error)

    def stop_reading(self, error: BaseException) -> None:
        if isinstance(error, StopIteration | StopAsyncIteration):  # It would pass for the end of the items.
            cause = error
            error = RuntimeError(
                f"adding an item raised {type(cause).__name__}: "
                "look for a bare next() in the functions that the stream was given"
            )
            error.__cause__ = cause
        if self.error is None and not self.is_closed:  # A journal that is closed can look nothing up.
            self.error = error
        self.is_reading = False

    def stop_starting(self, error: BaseException) -> None:
        if not isinstance(self.error, KeyboardInterrupt):
            self.error = error
        self.is_reading = False
        self.engine.lock.run(controls.stop_stream, self.engine.scheduler, self._group, STOPPED)

    def stop_for_ctrl_c(self, interrupt: KeyboardInterrupt) -> None:
        self._group.lets_started_finish = True
        self.stop_starting(interrupt)
        self.engine.waits.note_ctrl_c()
        if running := sum(task.running() for task in self._tasks_in_queue()):
            message = "%r: Ctrl-C: waiting for %d running task(s); press it again to stop at once"
            logger.warning(message, self.engine.name, running)

    def store_running_tasks(self) -> None:
        """The consumer is leaving. This blocks it for a while, so that the next run need not repeat them.

        A result that comes later is not stored. By then the program may have told the function to stop, or
        closed what it uses, so it may have returned with its work undone. A function that no abort can stop
        would run to its end only to be repeated, so that one gets longer.
        """
        lock = self.engine.lock
        if self.is_closed or lock.is_inherited or lock.is_held_here():
            return
        self._group.lets_started_finish = True
        lock.run(controls.stop_stream, self.engine.scheduler, self._group, CLOSED)
        _wait_for_all(self._tasks_in_queue(), _WAIT_TO_STORE)
        self._group.lets_started_finish = False  # They may send nothing more.
        lock.run(controls.stop_stream, self.engine.scheduler, self._group, CLOSED)
        if tasks := list(filter(_would_outlast_abort, self._tasks_in_queue())):
            message = "%r: waiting up to a minute to store %d running task(s); Ctrl-C ends the wait"
            logger.warning(message, self.engine.name, len(tasks))
            _wait_for_all(tasks, LONGEST_WAIT_FOR_REPLIES - _WAIT_TO_STORE)

    def _journal_failed(self, error: BaseException) -> None:
        if self._journal_failure is None:
            self._journal_failure = error
            self.stop_starting(error)

    def _give_journal_away(self, path: str) -> bool:
        """A newer stream wants the file. Returns whether this one has let go of it."""
        if self.is_awaited:
            return False
        error = RuntimeError(
            f"this stream was closed, as a newer one took over its journal {path!r}: "
            "read that one, or give each stream its own journal"
        )
        self.close(is_deliberate=True, then_raise=error)
        return True

    def finish(self) -> None:
        """Everything has been yielded. Raises what stopped the stream, if anything did."""
        # The last task is seen to be done a moment before its failure stops the stream, under the lock.
        error = self.engine.lock.read(lambda: self.error)
        self.close(error)
        if error is not None:
            raise error

    def close(
        self,
        raised: BaseException | None = None,
        *,
        is_deliberate: bool = False,
        then_raise: Exception | None = None,
    ) -> None:
        """`raised` is what the consumer's loop ends with. `then_raise` is for one that comes back to it."""
        if self.is_closed:
            return
        engine = self.engine
        cause = raised or self.error
        self.error = then_raise  # First, or a consumer on another thread could take this for the end.
        self.is_reading = False
        self.is_closed = True
        self._group.stop_reason = CLOSED

        # The account is taken before the abort, which hides what was running.
        account = None
        if not engine.lock.is_inherited:  # In a forked child, the work is still the parent's.
            if isinstance(cause, GaveUp) or not self._tally.is_complete():
                account = engine.lock.read(self._tally.describe, list(self._unyielded), self._batched())
            is_interrupted = not isinstance(cause, Exception | None)
            may_spare = self.journal is not None and self.settings.is_on_loop and not is_interrupted
            engine.lock.run(self._abort_tasks, self._tasks_in_queue(), may_spare)
        self._forget_all()

        may_wait = not (engine.lock.is_inherited or engine.lock.is_held_here())
        if self.journal is not None:
            self.journal.close(may_look=may_wait, was_idle=then_raise is not None)
        if self.settings.progress is not None:
            self.settings.progress.close(may_wait)

        subject = f"{engine.name!r}: the stream of {name_of(self.settings.fn)}"
        if account is not None and cause is None:
            level = logging.INFO if is_deliberate else logging.WARNING
            logger.log(level, "%s ended early: %s", subject, account)
        elif account is not None:
            why = "Ctrl-C" if isinstance(cause, KeyboardInterrupt) else type(cause).__name__
            logger.warning("%s ended early (%s): %s", subject, why, account)
        if may_wait and (spending := describe_spending(engine.stats().spent)):
            logger.info("%s has ended; spent so far: %s", subject, spending)
        if self._journal_failure is not None and self._journal_failure is not raised:
            logger.error("%r: %s", engine.name, self._journal_failure)
        self.wake()

    def _abort_tasks(self, now: float, tasks: list[Task[Any]], may_spare: bool) -> None:
        """It is one command of the queue's, so that no freed slot starts another of them.

        To cancel a coroutine that waits for a model would lose a reply that is paid for. So that one is
        spared until the journal has its reply, if `may_spare` allows it.
        """
        scheduler = self.engine.scheduler
        spared = []
        for task in tasks:
            job = task._job
            calls = job.context.get(KEPT_CALLS) if job and may_spare else None
            if calls is not None:  # First, as its reply may arrive on another thread just now.
                calls.closed_task = task
            if calls is not None and calls.asking:
                spared.append(task)
            elif job is not None:
                scheduler.cancel(now, job, CLOSED)
        if spared:
            self._group.lets_started_finish = False  # They may send nothing more.
            controls.stop_stream(now, scheduler, self._group, CLOSED)
            abort_the_rest = partial(self._abort_tasks, tasks=spared, may_spare=False)
            scheduler.expiries.set(now + LONGEST_WAIT_FOR_REPLIES, abort_the_rest)

    def _forget_all(self) -> None:
        """A thread that is still running keeps the group, which must not keep the items or the buffer."""
        self._unyielded = {}
        self._in_turn = deque()
        self._group.store = None
        self._group.can_read_on = self._group.has_unread = bool


def _wait_for_all(tasks: list[Task[Any]], seconds: float) -> None:
    ends_at = time.monotonic() + seconds
    for task in tasks:
        task._wait(max(0, ends_at - time.monotonic()))


def _would_outlast_abort(task: Task[Any]) -> bool:
    attempt = job.attempt if (job := task._job) and not task.done() else None
    return attempt is not None and attempt.runner.loop is None and not attempt.watches_signal
