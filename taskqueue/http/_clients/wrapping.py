"""Stepping into a library's class, once, and loudly if it is not built as expected."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from ..._support.compat import variables_of_caller

# There is no lock, which a fork could copy while it is held. Threads that race wrap the same original.
_originals: dict[tuple[Any, str], Any] = {}
_wrapped: set[tuple[Any, str]] = set()


def wrap_method(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    """Give each call of a method to `replacement`, with the original method before the call's arguments.

    Choose a method that mocks and tracers leave alone. When they stop, they put back what they found.
    """
    if (owner, name) in _wrapped:
        return
    require_fields(owner, name)
    original = _originals.setdefault((owner, name), getattr(owner, name))

    def blocking(*args: Any, **options: Any) -> Any:
        return replacement(original, *args, **options)

    async def awaiting(*args: Any, **options: Any) -> Any:
        return await replacement(original, *args, **options)

    wrapper = awaiting if inspect.iscoroutinefunction(replacement) else blocking
    setattr(owner, name, wraps(original)(wrapper))
    _wrapped.add((owner, name))


def wrap_in_context(
    owner: Any, name: str, context_of: Callable[..., AbstractContextManager[None]], *, is_async: bool
) -> None:
    """Run each call of a method inside the context that `context_of` gives for the same arguments."""

    def blocking(method: Any, /, *args: Any, **options: Any) -> Any:
        with context_of(*args, **options):
            return method(*args, **options)

    async def awaiting(method: Any, /, *args: Any, **options: Any) -> Any:
        with context_of(*args, **options):
            return await method(*args, **options)

    wrap_method(owner, name, awaiting if is_async else blocking)


@contextmanager
def set_meanwhile(variable: ContextVar[Any], value: object) -> Iterator[None]:
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)  # `reset` raises if the garbage collector is closing a coroutine.


def is_streamed_by_caller() -> bool:
    """For the replacement of a method that a library's `send` calls: the `stream` of that, or else True.

    `send` itself cannot be wrapped to learn this, as it is what mocks and tracers replace.
    """
    return bool(variables_of_caller(3).get("stream", True))


def require_fields(owner: Any, *names: str) -> None:
    for name in names:
        if not hasattr(owner, name):
            raise unknown_version(owner, f"its {owner.__name__} has no `{name}`")


def unknown_version(owner: Any, because: str) -> RuntimeError:
    package = getattr(owner, "__module__", owner.__name__).partition(".")[0]
    version = getattr(sys.modules.get(package), "__version__", "")
    return RuntimeError(
        f"attach() does not know this version of {package} {version}: {because}. "
        "Use a version that docs/sdk.md lists, or give the queue whole tasks instead."
    )
