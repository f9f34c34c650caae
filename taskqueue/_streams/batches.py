"""The buffer of a stream with `batch=`: the queue runs batches, and the consumer gets each item by itself.

    add -> a batch fills -> the queue runs it -> (the journal keeps its results) -> refill -> take

An item's task is no job of the queue's. It is settled in `refill`, on the consumer's thread, from the
outcome of its batch. There, too, a batch that was rejected is halved, and an item that may be retried is put
by for a later one.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial, update_wrapper
from typing import Any

from .._engine.task import Latch, Task
from .._runners.running import lineage
from .._scheduling.job import Job
from .._scheduling.reporter import LONG_WAIT
from .._scheduling.states import CANCELLED, NEW, RAISED, RETURNED
from .._scheduling.terms import Terms
from .._support.inputs import Input, first_spent, inputs_in
from .._support.log import log_failure, name_of
from .._time.clock import NEVER
from .._values.error_rules import answer_of
from .._values.failure import Failure
from .buffer import MOST_UNYIELDED, Buffer, StreamTask
from .journal.journal import Entry, StreamJournal
from .packing import Batch, Eager, Member, Packer
from .read_ahead import ItemBuffer
from .settings import StreamSettings
from .tally import has_run

_SPARE_BATCHES = 2  # One that fills, and one that waits, which is what makes an automatic limit grow.


class BatchBuffer(Buffer):
    def __init__(self, settings: StreamSettings, wake: Callable[[], None], size: int) -> None:
        super().__init__(settings, wake)
        self._fn = update_wrapper(Eager(settings.fn), settings.fn, ("__name__", "__qualname__"), ())
        self._packer = Packer(size, self.engine.settings, self._give_to_queue)
        self._batches: dict[Any, Batch] = {}  # By their tasks, until their outcomes are handed out.
        self._ended: deque[Task[Any]] = deque()  # The tasks of those that are done.
        self._backing_off: dict[int, list[Member]] = {}  # By the `id` of the list.
        self._due: deque[int] = deque()  # The keys of those whose backoff is over.
        self._group.inputs_of = self._inputs_of
        self._group.shows_failures = self._has_failed_items
        self.engine.after_winding_up.add(wake)  # No backoff ends after that.

    # From items to a job

    def room(self) -> int:
        if not self.is_reading or self.engine.lock.is_inherited:
            return 0
        if self.settings.buffersize is not None:
            return self.settings.buffersize - len(self._unyielded)
        size = self._packer.size
        batches = self.engine.scheduler.gate.slots + self._group.held_back + self._group.look_ahead
        window = min((batches + _SPARE_BATCHES) * size, max(MOST_UNYIELDED, _SPARE_BATCHES * size))
        # Stored results that wait for their turn must not keep the batch before them from filling.
        if self.settings.is_ordered and not self.is_next_done():
            window += min(self._reused, MOST_UNYIELDED)
        return int(window) - len(self._unyielded)

    def _run(self, item: object, terms: Terms, entry: Entry | None) -> None:
        task: Task[Any] = Task(self.engine)
        ends_at = NEVER if terms.deadline is None else self.engine.settings.clock.now() + terms.deadline
        self._unyielded[task] = member = Member(item, terms, entry, task, ends_at, inputs_in([item], lineage))
        if self.settings.is_ordered:
            self._in_turn.append(task)
        self._packer.add(member)

    def refill(self) -> None:
        while self._ended:
            self._hand_out(self._ended[0])
            del self._ended[0]  # Only now, or Ctrl-C could leave a batch that is waited for in vain.
        if self._group.stop_reason is not None or self.engine.last_threads is not None:
            self._due.extend(self._backing_off)  # They cannot run again, so let the queue tell them so.
        while self._due:
            for member in self._backing_off.pop(self._due.popleft(), ()):
                self._packer.add(member)
        if not self.is_reading:
            self._packer.flush_all()
        elif self._packer.open:
            self.note_full()

    def note_pause(self) -> None:
        self._packer.flush_all()

    def note_full(self) -> None:
        """If no batch can fill, as happens with many keys, the oldest go as they are."""
        if not self.is_next_done() and not self._ended and self.room() <= 0:
            while self._packer.open and len(self._batches) < self.engine.scheduler.gate.slots:
                self._packer.flush_oldest()

    def _give_to_queue(self, batch: Batch) -> None:
        items = [member.item for member in batch.members]
        # Its own journal keeps no calls, as another run would pack other batches.
        batch.job = job = self._job_for(self._fn, items, batch.terms(), calls=None)
        for it in batch.inputs():
            it.job_id = id(job)
        task = StreamTask(self.engine, job)
        task._on_settled = self._batch_settled
        room = None if self.engine.settings.max_size is None else Latch(self.engine, [job])
        try:
            self._batches[task] = batch
            self.engine.add(job, self.settings.is_on_loop, True, room, task)
        except Exception as error:  # The queue is closed, and the task has that error too.
            self.stop_reading(error)
        finally:
            if job.state is NEW:  # Ctrl-C came before the queue had it, so it will never end.
                self._batches.pop(task, None)

    # What the queue calls, on any thread

    def _inputs_of(self, job: Job) -> list[Input]:
        batch = self._batches.get(job.task)
        return batch.inputs() if batch else []

    def _results_of(self, job: Job, value: object) -> list[tuple[Member, object]]:
        """There are none if the stream has been closed, or the value is not one result for each item."""
        batch = self._batches.get(job.task)
        if batch is None or isinstance(results := batch.read(value), Exception):
            return []
        return list(zip(batch.members, results, strict=True))

    def _store(self, journal: StreamJournal, job: Job, value: object) -> Future[None] | None:
        return journal.save_all(
            (member.entry, result)
            for member, result in self._results_of(job, value)
            if member.entry and not isinstance(result, BaseException)
        )

    def _has_failed_items(self, job: Job, value: object) -> bool:
        has_any = any(isinstance(result, BaseException) for _, result in self._results_of(job, value))
        self._group.has_hidden_failure |= has_any
        return has_any

    def _batch_settled(self, task: Task[Any]) -> None:
        """Under the queue's lock."""
        if task._status == RAISED or self._group.has_hidden_failure:
            self._stop_if_given_up(task)
        self._ended.append(task)
        self.wake()

    def _end_backoff(self, key: int, now: float) -> None:
        self._due.append(key)
        self.wake()

    # From a batch's outcome to its items'

    def _hand_out(self, task: Task[Any]) -> None:
        batch = self._batches.pop(task, None)
        if batch is None:  # The stream was closed, or Ctrl-C cut this short before.
            return
        if has_run(task) and self._may_split(batch, task.exception()):
            self._packer.split(batch)
            return
        attempts = task.attempts
        for member in batch.members:
            member.tries += attempts
        if task.cancelled():
            self._settle_all(batch, CANCELLED, task.cancel_reason)
        elif task.exception() is not None:
            self._settle_all(batch, RAISED, task.exception())
        elif isinstance(results := batch.read(task.result()), Exception):
            self._settle_all(batch, RAISED, results)
        else:
            self._packer.note_success(batch)
            self._hand_out_results(batch, results)

    def _may_split(self, batch: Batch, error: BaseException | None) -> bool:
        if len(batch.members) == 1 or not isinstance(error, Exception):
            return False
        try:
            is_named = answer_of(self.settings.split_on, error)
        except Exception as mistake:
            log_failure(f"split_on raised for a {type(error).__name__}, so the batch is not split", mistake)
            return False
        blames_input = is_named or self.engine.settings.classifier.rules.blames_input(error)
        return bool(blames_input) and all(map(self._rewind, batch.members))

    def _rewind(self, member: Member) -> bool:
        """Returns whether the item is as good as new. If not, another batch would get it empty."""
        spent = first_spent(member.inputs)
        if spent is not None:
            message = (
                f"{name_of(self.settings.fn)} has failed for an item with a {type(spent).__name__} that "
                "can be read only once or that others may be using, so it joins no other batch. Pass a "
                "path, bytes or a list instead"
            )
            self.engine.lock.run(self._warn_once, "spent items", message)
        return spent is None

    def _hand_out_results(self, batch: Batch, results: list[Any]) -> None:
        again = []
        delay = 0.0
        for member, result in zip(batch.members, results, strict=True):
            if not isinstance(result, BaseException):
                self._settle(member, RETURNED, result)
                continue
            seconds = self._delay_before_retry(member, result)
            if seconds < NEVER and self._rewind(member):
                again.append(member)
                delay = max(delay, seconds)
            else:
                self._settle(member, RAISED, result)
        if again:
            self._backing_off[id(again)] = again
            self.engine.lock.run(self._begin_backoff, id(again), delay)

    def _delay_before_retry(self, member: Member, error: BaseException) -> float:
        if self._group.stop_reason is not None or not self.engine.scheduler.lifecycle.allows_retries:
            return NEVER
        failure = Failure(error, None, member.tries)
        delay = self.engine.settings.classifier.delay_for_item(self._stand_in(member.terms), failure)
        return delay if self.engine.settings.clock.now() + delay < member.ends_at else NEVER

    def _begin_backoff(self, now: float, key: int, delay: float) -> None:
        if delay >= LONG_WAIT:
            name = name_of(self.settings.fn)
            message = f"some items of {name} keep failing, and wait {delay:.0f} s for their next batch"
            self._warn_once(now, "items of batches", message)
        self.engine.scheduler.expiries.set(now + delay, partial(self._end_backoff, key))

    def _warn_once(self, now: float, topic: str, message: str) -> None:
        self.engine.scheduler.reporter.warn_once(topic, message)

    def _settle_all(self, batch: Batch, status: int, value: object) -> None:
        for member in batch.members:
            self._settle(member, status, value)

    def _settle(self, member: Member, status: int, value: object) -> None:
        task = member.task
        if status == RAISED:  # A failure that nobody reads is logged under the name of its job's function.
            task._job = self._stand_in(member.terms)
        task._attempts = member.tries
        member.inputs = []
        task._settle(status, value)
        self._tally.count(task)
        if not self.settings.is_ordered:
            self._in_turn.append(task)

    # Yielding and ending

    def can_go_on(self) -> bool:
        return bool(self._ended or self._due) or super().can_go_on()

    def is_over(self) -> bool:
        """A Ctrl-C may land while a batch is handed out, and leave some of its items with no outcome."""
        is_at_rest = not (self._batches or self._backing_off or self.is_next_done())
        return super().is_over() or (isinstance(self.error, KeyboardInterrupt) and is_at_rest)

    def awaited(self) -> list[Job | None]:
        jobs = [job for task in self._tasks_in_queue() if (job := task._job)]
        return [*jobs, *[None] * len(self._backing_off)]

    def _tasks_in_queue(self) -> list[Task[Any]]:
        return list(self._batches)

    def _batched(self) -> list[Task[Any]]:
        return [task for task, batch in self._batches.copy().items() for _ in batch.members]

    def _forget_all(self) -> None:
        super()._forget_all()
        self.engine.after_winding_up.discard(self.wake)
        self._batches = {}
        self._backing_off = {}
        self._packer.open = {}


def buffer_for(settings: StreamSettings, wake: Callable[[], None]) -> Buffer:
    if settings.batch is None:
        return ItemBuffer(settings, wake)
    return BatchBuffer(settings, wake, settings.batch)
