"""Running thread tasks on somebody else's executor. One of our threads waits for each."""

import pickle
import sys
import traceback
import uuid
from collections.abc import Callable
from concurrent.futures import Executor
from contextvars import Context, copy_context
from typing import Any

from .current import current


def run_on(executor: Executor, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    call = _Call(fn, args, kwargs)
    processes = sys.modules.get("concurrent.futures.process")
    is_process_pool = processes is not None and isinstance(executor, processes.ProcessPoolExecutor)
    future = executor.submit(_run_pickled, _dumps(call)) if is_process_pool else executor.submit(call)
    # Dask reports a cancel as done while the call runs on, which would free its slot too soon.
    if not type(executor).__module__.startswith("distributed."):
        current().signal.add_callback(future.cancel)
    if not is_process_pool:
        return future.result()
    value, error = pickle.loads(future.result())
    if error is not None:
        raise error from RemoteTraceback(value)
    return value


class RemoteTraceback(Exception):
    """Where an error was raised, in the other process."""


class _Call:
    """A call with no arguments left for `submit` to claim, as Dask does `key` and `priority`."""

    _context: Context | None = None

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._fn, self._args, self._kwargs = fn, args, kwargs
        self._context = copy_context()
        self._nonce = uuid.uuid4().hex  # Dask takes equal calls for one.
        self.__name__ = getattr(fn, "__name__", "task")

    def __call__(self) -> Any:
        if self._context is None:
            return self._fn(*self._args, **self._kwargs)
        return self._context.run(self._fn, *self._args, **self._kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_context"}


def _dumps(value: object) -> bytes:
    from multiprocessing.reduction import ForkingPickler  # Slow to import, and loaded by any process pool.

    return bytes(ForkingPickler.dumps(value))


def _run_pickled(call: bytes) -> bytes:
    """A process pool breaks for good if it fails to unpickle anything, so we do that ourselves."""
    try:
        return _dumps((pickle.loads(call)(), None))
    except BaseException as error:
        where = "\n" + "".join(traceback.format_exception(error))
        try:
            outcome = _dumps((where, error))
            pickle.loads(outcome)
        except Exception:
            outcome = _dumps(
                (where, pickle.PicklingError(f"the task raised {error!r}, which cannot be pickled"))
            )
        return outcome
