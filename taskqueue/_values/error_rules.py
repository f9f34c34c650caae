"""How a user names some errors: by a class, a tuple of classes, or a function of the error."""

from collections.abc import Callable
from typing import Any, TypeAlias

Errors: TypeAlias = type[BaseException] | tuple[type[BaseException], ...] | Callable[[Any], object]


def answer_of(rule: Errors | None, error: Exception) -> object:
    """It may run the user's code, and so may raise."""
    if rule is None or isinstance(rule, type | tuple):
        return isinstance(error, rule or ())
    return rule(error)
