from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from .._support import checks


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
    checks.error_rule("on", on, "a Failure")


def ask(on: On, failure: Failure) -> object:
    """What `on` says about this failure. May run user code."""
    if isinstance(on, type | tuple):
        return isinstance(failure.error, on)
    return on(failure)
