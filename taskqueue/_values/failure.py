from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from .._support.checks import is_async


@dataclass(frozen=True)
class Failure:
    """One failed attempt.

    Attributes:
        error: What it raised, or `None` if it returned.
        value: What it returned, if that counted as a failure.
        attempt: Which attempt it was, from 1.
    """

    error: BaseException | None = None
    value: Any = None
    attempt: int = 1


On: TypeAlias = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Failure], object]


def check_on(on: object) -> None:
    if on is None or (callable(on) and not isinstance(on, type) and not is_async(on)):
        return
    classes = on if isinstance(on, tuple) else (on,)
    if not all(isinstance(cls, type) and issubclass(cls, BaseException) for cls in classes):
        raise TypeError(
            f"on must be an exception class, a tuple of them, or a plain function of a Failure, not {on!r}"
        )


def ask(on: On, failure: Failure) -> object:
    """What `on` says about this failure. May run user code."""
    if isinstance(on, type | tuple):
        return isinstance(failure.error, on)
    return on(failure)
