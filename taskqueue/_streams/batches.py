"""The buffer of a stream with `batch=`: the queue runs batches, and the consumer gets each item by itself.

    add -> a batch fills -> the queue runs it -> (the journal keeps its results) -> refill -> take

An item's task is no job of the queue's. It is settled in `refill`, on the consumer's thread, from the
outcome of its batch. There, too, a batch that was rejected is halved, and an item that may be retried is put
by for a later one.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from contextvars import copy_context
from functools import partial
from typing import Any, TypeVar

from .._engine.task import Latch, Task
from .._limits.interface import Cost
from .._limits.keys import KeyLimits
from .._scheduling.job import EMPTY_CONTEXT, NO_KEYWORDS, Job
from .._scheduling.reporter import LONG_WAIT
from .._scheduling.states import CANCELLED, RAISED, RETURNED
from .._support.log import log_failure, name_of
from .._time.clock import NEVER
from .._values.error_rules import answer_of
from .._values.failure import Failure
from .._values.kept_calls import KEPT_CALLS
from .buffer import Args, Buffer, StreamTask, was_stopped
from .journal.journal import Entry
from .packing import Batch, Member, Packer
from .read_ahead import MOST_UNYIELDED
from .settings import StreamSettings
from .tally import has_run

Item = TypeVar("Item")
T = TypeVar("T")

_SPARE_BATCHES = 2  # One that fills, and one that waits, which is what makes an automatic limit grow.


class BatchBuffer(Buffer[Item, T]):
    def __init__(self, settings: StreamSettings, wake: Callable[[], None]) -> None:
        super().__init__(settings, wake)
        assert settings.batch is not None
        self._packer = Packer(settings.batch, self._could_fit)
        self._split_on = settings.split_on
        self._buffersize = settings.buffersize
        self._loop: object = None
        self._given: dict[Task[Any], tuple[Job, Args]] = {}  # The tasks of the batches that the queue has.
        self._batches: dict[int, Batch] = {}  # The same batches, by the `id` of their arguments.
        self._ended: deque[Task[Any]] = deque()
        self._backing_off: dict[int, list[Member]] = {}
        self._due: deque[int] = deque()
        self._group.shows_failures = self._has_failed_items
        self.engine.after_winding_up.add(wake)  # No backoff ends after that.

    # Reading

    def room(self) -> int:
        if not self.is_reading or self.engine.lock.is_inherited:
            return 0
        if self._buffersize is not None:
            return self._buffersize - len(self._tasks)
        size = self._packer.size
        batches = self.engine.scheduler.gate.slots + self._group.held_back + self._group.look_ahead
        window = min((batches + _SPARE_BATCHES) * size, max(MOST_UNYIELDED, _SPARE_BATCHES * size))
        # Stored results that wait for their turn must not keep the batch before them from filling.
        reused = min(self._reused, MOST_UNYIELDED) if self._is_ordered and not self.is_next_done() else 0
        return int(window) + reused - len(self._tasks)

    def _run(self, args: Args, loop: object, entry: Entry | None) -> None:
        terms = self._terms_of(args, loop)
        if terms is None:
            return
        task: Task[T] = Task(self.engine)
        self._tasks[task] = args
        if self._is_ordered:
            self._in_turn.append(task)
        self._loop = loop
        ends_at = NEVER if terms.deadline is None else self.engine.settings.clock.now() + terms.deadline
        if full := self._packer.add(Member(args[0], task, entry, terms, ends_at)):
            self._give(full)

    def _could_fit(self, cost: Cost, key_limits: KeyLimits | None) -> bool:
        settings = self.engine.settings
        try:
            settings.check_cost(cost, key_limits)
        except ValueError:
            return False
        return all(cost.get(unit, 0) <= limit for unit, limit in (settings.budget or {}).items())

    def note_pause(self) -> None:
        self._give(self._packer.take_all())

    def refill(self) -> None:
        while self._ended:
            self._hand_out(self._ended.popleft())
        has_ended = self._group.stop_reason is not None or self.engine.last_threads is not None
        if self._backing_off and has_ended:
            self._due.extend(self._backing_off)
        while self._due:
            for member in self._backing_off.pop(self._due.popleft(), ()):
                self._give(self._packer.add(member))
        if not self.is_reading:
            self._give(self._packer.take_all())
        else:
            self.note_full()

    def note_full(self) -> None:
        """If no batch can fill, as happens with many keys, the oldest go as they are."""
        if not self.is_next_done() and not self._ended and self.room() <= 0:
            while len(self._given) < self.engine.scheduler.gate.slots and (
                oldest := self._packer.take_oldest()
            ):
                self._give(oldest)

    def _give(self, batches: Iterable[Batch]) -> None:
        engine = self.engine
        for batch in batches:
            args = ([member.item for member in batch.members],)
            context = copy_context()
            context.run(KEPT_CALLS.set, None)  # Another run would pack other batches.
            job = Job(self._fn, args, NO_KEYWORDS, context, batch.terms(), self._loop)
            task: StreamTask[Any] = StreamTask(engine, job)
            task._on_settled = self._batch_settled
            self._batches[id(args)] = batch
            self._given[task] = job, args
            room = None if engine.settings.max_size is None else Latch(engine, [job])
            try:
                engine.add(job, self._is_on_loop, True, room, task)
            except Exception as error:  # The queue is closed, and the task has that error too.
                self.stop_reading(error)

    # What the queue calls, on any thread

    def _store(self, args: tuple[Any, ...], value: object) -> Future[None] | None:
        batch = self._batches.get(id(args))
        if self.journal is None or batch is None or isinstance(results := batch.read(value), Exception):
            return None
        pairs = zip(batch.members, results, strict=True)
        return self.journal.save_all(
            [(it.entry, result) for it, result in pairs if it.entry and not isinstance(result, BaseException)]
        )

    def _has_failed_items(self, args: tuple[Any, ...], value: object) -> bool:
        batch = self._batches.get(id(args))
        results = batch.read(value) if batch else []
        has_any = isinstance(results, list) and any(isinstance(it, BaseException) for it in results)
        self._group.has_hidden_failure |= has_any
        return has_any

    def _batch_settled(self, task: Task[Any]) -> None:
        """Under the queue's lock."""
        self._stop_if_given_up(task)
        self._ended.append(task)
        self.wake()

    def _end_backoff(self, key: int, now: float) -> None:
        self._due.append(key)
        self.wake()

    # From a batch's outcome to its items'

    def _hand_out(self, task: Task[Any]) -> None:
        job, args = self._given.pop(task, (None, None))
        if job is None:  # The stream was closed.
            return
        batch = self._batches.pop(id(args))
        if task.cancelled():
            self._settle_all(batch, CANCELLED, task.cancel_reason, task.attempts)
        elif (error := task.exception()) is not None and self._may_split(batch, task, error):
            self._give(self._packer.parts_of(batch, abs(job.number)))
        elif error is not None:
            self._settle_all(batch, RAISED, error, task.attempts)
        elif isinstance(results := batch.read(task.result()), Exception):
            self._settle_all(batch, RAISED, results, task.attempts)
        else:
            self._packer.note_success(batch)
            self._hand_out_results(batch, results, task.attempts)

    def _may_split(self, batch: Batch, task: Task[Any], error: BaseException) -> bool:
        if len(batch.members) == 1 or not has_run(task) or not isinstance(error, Exception):
            return False
        try:
            is_named = answer_of(self._split_on, error)
        except Exception as mistake:
            log_failure(f"split_on raised for a {type(error).__name__}, so the batch is not split", mistake)
            return False
        return bool(is_named) or self.engine.settings.classifier.rules.blames_input(error)

    def _hand_out_results(self, batch: Batch, results: list[Any], attempts: int) -> None:
        again = []
        delay = 0.0
        for member, result in zip(batch.members, results, strict=True):
            member.tries += attempts
            if not isinstance(result, BaseException):
                self._settle(member, RETURNED, result)
            elif (seconds := self._delay_before_retry(member, result)) == NEVER:
                self._settle(member, RAISED, result)
            else:
                again.append(member)
                delay = max(delay, seconds)
        if again:
            self._backing_off[id(again)] = again
            self.engine.lock.run(self._begin_backoff, id(again), delay)

    def _delay_before_retry(self, member: Member, error: BaseException) -> float:
        if self._group.stop_reason is not None or not self.engine.scheduler.lifecycle.allows_retries:
            return NEVER
        settings = self.engine.settings
        delay = settings.classifier.delay_for_item(self._job_for(member), Failure(error, None, member.tries))
        return delay if settings.clock.now() + delay < member.ends_at else NEVER

    def _job_for(self, member: Member) -> Job:
        """It never runs. It gives an item's terms and the function's name to what expects a job."""
        return Job(self._fn, (), NO_KEYWORDS, EMPTY_CONTEXT, member.terms, None)

    def _begin_backoff(self, now: float, key: int, delay: float) -> None:
        if delay >= LONG_WAIT:
            message = (
                f"some items of {name_of(self._fn)} keep failing, and wait {delay:.0f} s for their next batch"
            )
            self.engine.scheduler.reporter.warn_once("items of batches", message)
        self.engine.scheduler.expiries.set(now + delay, partial(self._end_backoff, key))

    def _settle_all(self, batch: Batch, status: int, value: object, attempts: int) -> None:
        for member in batch.members:
            member.tries += attempts
            self._settle(member, status, value)

    def _settle(self, member: Member, status: int, value: object) -> None:
        task = member.task
        if status == RAISED:  # A failure that nobody reads is logged under the name of its job's function.
            task._job = self._job_for(member)
        task._attempts = member.tries
        task._settle(status, value)
        if not self._is_ordered:
            self._in_turn.append(task)
        if self._progress is not None and not was_stopped(task):
            self.engine.lock.read(self._progress.count, "succeeded" if status == RETURNED else "failed")

    # Yielding and ending

    def can_go_on(self) -> bool:
        return bool(self._ended or self._due) or super().can_go_on()

    def is_over(self) -> bool:
        """A Ctrl-C may land while a batch is handed out, and leave some of its items with no outcome."""
        is_at_rest = not (self._given or self._backing_off or self.is_next_done())
        return super().is_over() or (isinstance(self.error, KeyboardInterrupt) and is_at_rest)

    def awaited(self) -> list[Job | None]:
        return [*self._jobs(), *[None] * len(self._backing_off)]

    def _jobs(self) -> list[Job]:
        return [job for task in list(self._given) if (job := task._job)]

    def _running(self) -> list[Task[Any]]:
        return [task for task in list(self._given) if task.running()]

    def _forget_all(self) -> None:
        super()._forget_all()
        self.engine.after_winding_up.discard(self.wake)
        self._given = {}
        self._batches = {}
        self._backing_off = {}
        list(self._packer.take_all())


def buffer_for(settings: StreamSettings, wake: Callable[[], None]) -> Buffer[Any, Any]:
    return Buffer(settings, wake) if settings.batch is None else BatchBuffer(settings, wake)
