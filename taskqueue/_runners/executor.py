"""Running thread tasks on somebody else's executor. One of our threads waits for each."""

import pickle
import sys
import threading
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import copy_context
from functools import partial
from importlib import import_module
from typing import Any

from .._current import RUNNING, current


class RemoteTraceback(Exception):
    """Where an error was raised, in the other process."""


def run_on(executor: Executor, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    # With no arguments left, `submit` can claim none, as Dask's does `key` and `priority`.
    call = partial(fn, *args, **kwargs)
    is_dask = _is_a(executor, "distributed.cfexecutor", "ClientExecutor")
    if is_dask:
        dumps = import_module("cloudpickle").dumps
    elif _is_a(executor, "concurrent.futures.process", "ProcessPoolExecutor"):
        dumps = _dumps_for_pool
    else:
        future = executor.submit(_InContext(call))
        current().signal.add_callback(future.cancel)
        return future.result()
    # Dask takes equal calls for one, hence the nonce.
    future = executor.submit(partial(_run_pickled, dumps(call), dumps, uuid.uuid4().hex))
    if not is_dask:  # It reports a cancel as done while the call runs on, which would free the slot too soon.
        current().signal.add_callback(future.cancel)
    value, error = pickle.loads(future.result())
    if error is not None:
        raise error from RemoteTraceback(value)
    return value


def _is_a(executor: Executor, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(executor, getattr(sys.modules[module], name))


class _InContext:
    """A call that keeps its context variables, unless it is sent to another process."""

    def __init__(self, call: Callable[[], Any]) -> None:
        self._call = call
        self._context = copy_context()

    def __call__(self) -> Any:
        if running := self._context.get(RUNNING):
            running[1].thread = threading.get_ident()  # So that a deadlock on this thread is seen.
        return self._context.run(self._call)

    def __reduce__(self) -> tuple[Any, ...]:
        return _InContext, (self._call,)


def _dumps_for_pool(value: object) -> bytes:
    from multiprocessing.reduction import ForkingPickler  # Slow to import, and loaded by any process pool.

    return bytes(ForkingPickler.dumps(value))


def _run_pickled(call: bytes, dumps: Callable[[object], bytes], nonce: str) -> bytes:
    """We pickle for ourselves: what fails to cross breaks a process pool for good, and hangs Dask."""
    try:
        return dumps((pickle.loads(call)(), None))
    except BaseException as error:
        where = "\n" + "".join(traceback.format_exception(error))
        try:
            outcome = dumps((where, error))
            pickle.loads(outcome)
        except Exception:
            outcome = dumps(
                (where, pickle.PicklingError(f"the task raised {error!r}, which cannot be pickled"))
            )
        return outcome
