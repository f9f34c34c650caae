"""`Executor.map`, with `buffersize` on every Python."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from .._engine.task import Task


def map_in_order(
    put: Callable[..., Task[Any]],
    calls: Iterator[tuple[Any, ...]],
    timeout: float | None,
    buffersize: int | None,
) -> Iterator[Any]:
    ends_at = None if timeout is None else time.monotonic() + timeout

    def time_left() -> float | None:
        return None if ends_at is None else ends_at - time.monotonic()

    def results() -> Iterator[Any]:
        try:
            while tasks:
                tasks.extend(put(args, timeout=time_left()) for args in islice(calls, 1))
                tasks[0].exception(time_left())
                yield tasks.popleft().result()
        finally:
            while tasks:
                tasks.pop().cancel()  # From the back, so that no freed slot starts one of the others.

    # The first calls are made now, not when the first result is asked for.
    tasks = deque(put(args, timeout=time_left()) for args in islice(calls, buffersize))
    return results()
