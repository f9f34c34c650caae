"""Running thread tasks on somebody else's executor. One of our threads waits for each."""

import pickle
import sys
import threading
import traceback
import uuid
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from contextvars import copy_context
from functools import partial
from importlib import import_module
from typing import Any

from .running import CURRENT_ATTEMPT, set_running


class RemoteTraceback(Exception):
    """Where an error was raised, in the other process."""


def run_on(
    executor: Executor, call: Callable[[], Any], on_stop: Callable[[Callable[[], object]], None]
) -> Any:
    """`on_stop` takes a function to call if the task is aborted or runs out of time."""
    is_dask = _is_a(executor, "distributed.cfexecutor", "ClientExecutor")
    if is_dask:
        dumps = import_module("cloudpickle").dumps
    elif _is_a(executor, "concurrent.futures.process", "ProcessPoolExecutor"):
        dumps = _dumps_for_pool
    else:
        future = executor.submit(_InContext(call))
        on_stop(future.cancel)
        return future.result()
    # Dask takes equal calls for one, hence the nonce.
    future = executor.submit(partial(_run_pickled, dumps(call), dumps, uuid.uuid4().hex))
    if not is_dask:  # It reports a cancel as done while the call runs on, which would free the slot too soon.
        on_stop(future.cancel)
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
        if running := self._context.get(CURRENT_ATTEMPT):  # So that a deadlock on this thread is seen.
            self._context.run(set_running, (running[0], running[1], threading.get_ident()))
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
        for form in (error, _Remade(error, dumps)):
            if _can_cross(form, dumps):
                return dumps((where, form))
        message = (
            f"the task raised a {type(error).__qualname__}, which cannot be pickled ({error}): "
            "catch it in the task, and raise a plain exception"
        )
        return dumps((where, pickle.PicklingError(message)))


def _can_cross(value: object, dumps: Callable[[object], bytes]) -> bool:
    try:
        pickle.loads(dumps(value))
    except Exception:
        return False
    return True


class _Remade:
    """Unpickles as a copy of an error that does not survive pickling, as those of most HTTP clients do not.

    The copy is made without calling the constructor, and has None for each part that cannot cross.
    """

    def __init__(self, error: BaseException, dumps: Callable[[object], bytes]) -> None:
        self._error = error
        self._dumps = dumps

    def __reduce__(self) -> tuple[Any, ...]:
        args = tuple(map(self._portable, self._error.args))
        fields = {name: self._portable(value) for name, value in vars(self._error).items()}
        return _remake, (type(self._error), args, fields)

    def _portable(self, value: object) -> object:
        forms = (value, dict(value)) if isinstance(value, Mapping) else (value,)  # aiohttp's headers
        return next((form for form in forms if _can_cross(form, self._dumps)), None)


def _remake(kind: type[BaseException], args: tuple[object, ...], fields: dict[str, object]) -> BaseException:
    error = kind.__new__(kind)
    error.args = args
    vars(error).update(fields)
    return error
