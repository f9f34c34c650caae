"""One call of a function under `queue.wrap`. All its attempts run on its caller's thread or asyncio task.

Each attempt is reported as a worker would report it, so the queue judges it like any other task.
"""

import asyncio
import concurrent.futures
from inspect import isawaitable, iscoroutine
from typing import Any

from .._engine.caller import Caller
from .._scheduling.states import RAISED, RETURNED


class WrappedCall(Caller):
    def run(self) -> Any:
        attempts = self._engine.attempts
        try:
            while not self.done() and (attempt := self.wait()):
                self.become_current(attempt)
                try:
                    value = attempts.invoke(attempt)
                    error = None
                except Exception as raised:
                    value = None
                    error = raised
                finally:
                    self.stop_being_current()
                self.attempt = None
                if self._engine.lock.is_inherited:  # The function has forked, and this is the child.
                    self._settle(RAISED if error else RETURNED, error or value)
                elif iscoroutine(value):
                    self._engine.workers.hand_over(attempt, value, self.job.context.copy(), None)
                else:
                    attempts.report(attempt, value, error)
            return self._result(concurrent.futures.CancelledError)
        except BaseException:
            self.abandon()
            raise
        finally:
            error = None  # Its traceback has this frame, and that would be a cycle.

    async def run_async(self) -> Any:
        attempts = self._engine.attempts
        error: BaseException | None
        try:
            while not self.done() and (attempt := await self.wait_async()):
                self.become_current(attempt)
                value = error = None
                try:
                    value = attempts.invoke(attempt)
                    if isawaitable(value):
                        value = await value
                except (Exception, asyncio.CancelledError) as raised:
                    error = raised
                finally:
                    self.stop_being_current()
                # The queue cancels the caller's task to end an attempt that is out of time, and may retry.
                if not self.was_interrupted(error) and isinstance(error, asyncio.CancelledError):
                    raise error
                self.attempt = None
                attempts.report(attempt, None if error else value, error)
            return self._result(asyncio.CancelledError)
        except BaseException:
            self.abandon()
            raise
        finally:
            error = None  # As in `run`.

    def _result(self, cancelled: type[BaseException]) -> Any:
        if self._status == RETURNED:
            return self._value
        try:
            if self._status == RAISED:
                raise self._value
            raise cancelled() if self._value is None else cancelled(self._value)
        finally:
            self._value = None
