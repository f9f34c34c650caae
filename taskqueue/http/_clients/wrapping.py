"""Stepping into a library's class, once, and loudly if it is not built as expected."""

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


def wrap_method(owner: Any, name: str, wrapper_of: Callable[[Any], Any]) -> None:
    """Choose a method that mocks and tracers leave alone. When they stop, they put back what they found."""
    if (owner, name) not in _wrapped:
        require_fields(owner, name)
        original = _originals.setdefault((owner, name), getattr(owner, name))
        setattr(owner, name, wraps(original)(wrapper_of(original)))
        _wrapped.add((owner, name))


def wrap_in_context(
    owner: Any, name: str, context_of: Callable[..., AbstractContextManager[None]], *, is_async: bool
) -> None:
    """Run each call of a method inside the context that `context_of` gives for the same arguments."""

    def wrapper_of(method: Any) -> Any:
        def blocking(*args: Any, **options: Any) -> Any:
            with context_of(*args, **options):
                return method(*args, **options)

        async def awaiting(*args: Any, **options: Any) -> Any:
            with context_of(*args, **options):
                return await method(*args, **options)

        return awaiting if is_async else blocking

    wrap_method(owner, name, wrapper_of)


@contextmanager
def set_meanwhile(variable: ContextVar[Any], value: object) -> Iterator[None]:
    before = variable.get()
    variable.set(value)
    try:
        yield
    finally:
        variable.set(before)  # `reset` raises if the garbage collector is closing a coroutine.


def is_streamed_by_caller() -> bool:
    """For a wrapper that a library's `send` calls: the `stream` that was given to that. If in doubt, True.

    `send` itself cannot be wrapped to learn this, as it is what mocks and tracers replace.
    """
    return bool(variables_of_caller(2).get("stream", True))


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
