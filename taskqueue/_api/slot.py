"""A `slot()` block: a job whose work is the body of a `with` statement."""

import asyncio
import concurrent.futures
from types import TracebackType

from .._engine.caller import Caller
from .._scheduling.job import Attempt
from .._values.errors import TaskTimeout
from .._values.outcome import PLAIN_SUCCESS

_USED = "a slot() can be entered only once: call queue.slot() anew for each block"
_CANCELLATIONS = (asyncio.CancelledError, concurrent.futures.CancelledError, GeneratorExit, KeyboardInterrupt)


def a_block() -> str:
    """Stands for a block's function, and names it in messages."""
    return "a slot() block"


class Slot(Caller):
    """What `queue.slot()` returns: a context manager, for `with` or `async with`, to be used once."""

    def __enter__(self) -> None:
        if self.thread:
            raise RuntimeError(_USED)
        try:
            self._begin(self.wait())
        except BaseException:
            self.abandon()
            raise

    async def __aenter__(self) -> None:
        if self.thread:
            raise RuntimeError(_USED)
        try:
            self._begin(await self.wait_async())
        except BaseException:
            self.abandon()
            raise

    def _begin(self, attempt: Attempt | None) -> None:
        if attempt is None:
            raise self.why_ended()
        self.become_current(attempt)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        engine = self._engine
        attempt = self.attempt
        assert attempt is not None
        replacement = None
        outcome = None
        try:
            self.stop_being_current()
            if attempt.stop_reason is not None:
                is_late = error is None and isinstance(attempt.stop_reason[0], TaskTimeout)
                if self.was_interrupted(error) or is_late:
                    replacement = self.why_ended()
            elif error is None:
                outcome = PLAIN_SUCCESS
            elif not isinstance(error, _CANCELLATIONS):
                outcome = engine.settings.classifier.classify(attempt, None, error, may_retry=False)
            self._asyncio_task = None
            self.attempt = None
            if engine.lock.is_inherited:
                pass
            elif outcome is PLAIN_SUCCESS:
                engine.lock.run_pair(engine.attempts.succeed, attempt, None, None)
            else:
                engine.lock.run(engine.scheduler.finish, attempt, None, outcome)
        except BaseException:
            self.abandon()
            raise
        if replacement is not None:
            raise replacement from error

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.__exit__(kind, error, traceback)
